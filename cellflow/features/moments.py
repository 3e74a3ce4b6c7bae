"""Image moments of a region, and the ellipse and Hu invariants derived from them."""

import math

import numpy as np

from cellflow.features.primitives import float64, leaf_kernel

type ThirdMoments = tuple[float, float, float, float]


@leaf_kernel
def _sum_powers(x: float) -> tuple[float, float, float]:
    """Return the sums of i, i**2 and i**3 for i from 0 to x - 1."""
    first = x * (x - 1) / 2
    return first, first * (2 * x - 1) / 3, first * first


@leaf_kernel
def _sum_row_powers(row: np.ndarray, start: int, stop: int) -> tuple[float, float, float, float]:
    """Return the sums of x**0 to x**3 over a row: those of the full run minus its gaps."""
    low, high = _sum_powers(float64(start)), _sum_powers(float64(stop))
    n, x, xx, xxx = float64(stop - start), high[0] - low[0], high[1] - low[1], high[2] - low[2]
    run = row[start:stop]
    for i in range(len(run)):
        if not run[i]:
            gap = float64(start + i)
            n, x, xx, xxx = n - 1, x - gap, xx - gap * gap, xxx - gap * gap * gap
    return n, x, xx, xxx


@leaf_kernel
def compute_area_moments(
    padded: np.ndarray, stride: int, ends: np.ndarray, height: int
) -> tuple[float, float, float, tuple[float, float, float], ThirdMoments]:
    """Return area, centroid y and x, and central moments (yy, yx, xx), (yyy, yyx, yxx, xxx)."""
    n = sy = sx = syy = syx = sxx = syyy = syyx = syxx = sxxx = 0.0
    for row in range(height):
        if ends[0, row] + ends[1, row] <= 0:
            y = float64(row)
            pixels = padded[(row + 1) * stride + 1 :]
            m, x, xx, xxx = _sum_row_powers(pixels, ends[0, row], 1 - ends[1, row])
            n, sx, sxx, sxxx = n + m, sx + x, sxx + xx, sxxx + xxx
            sy, syx, syxx = sy + y * m, syx + y * x, syxx + y * xx
            syy, syyx, syyy = syy + y * y * m, syyx + y * y * x, syyy + y * y * y * m
    y, x = sy / n, sx / n
    # The numerators are exact integers, so a symmetric region's moments cancel exactly.
    yy, yx = (n * syy - sy * sy) / (n * n), (n * syx - sy * sx) / (n * n)
    xx = (n * sxx - sx * sx) / (n * n)
    third = (
        syyy / n - y * (3 * yy + y * y),
        syyx / n - 2 * y * yx - x * (yy + y * y),
        syxx / n - 2 * x * yx - y * (xx + x * x),
        sxxx / n - x * (3 * xx + x * x),
    )
    return n, y, x, (yy, yx, xx), third


@leaf_kernel
def fit_ellipse(second: tuple[float, float, float]) -> tuple[float, float, float, float]:
    """Return the major axis, minor axis, eccentricity and orientation for second moments."""
    yy, yx, xx = second
    discriminant = math.sqrt((yy - xx) ** 2 + 4 * yx * yx)
    major, minor = (yy + xx + discriminant) / 2, max(yy + xx - discriminant, 0.0) / 2
    eccentricity = math.sqrt(1 - minor / major) if major else 0.0
    angle = math.atan2(2 * yx, yy - xx) / 2 if discriminant else -math.pi / 4
    return 4 * math.sqrt(major), 4 * math.sqrt(minor), eccentricity, angle


@leaf_kernel
def compute_hu_invariants(
    area: float, second: tuple[float, float, float], third: ThirdMoments
) -> tuple[float, ...]:
    yy, yx, xx = second[0] / area, second[1] / area, second[2] / area
    scale = 1 / (area * math.sqrt(area))
    a, b = (third[0] + third[2]) * scale, (third[1] + third[3]) * scale
    c, d = (third[0] - 3 * third[2]) * scale, (3 * third[1] - third[3]) * scale
    real, imaginary = a * (a * a - 3 * b * b), b * (3 * a * a - b * b)
    return (
        yy + xx,
        (yy - xx) ** 2 + 4 * yx * yx,
        c * c + d * d,
        a * a + b * b,
        c * real + d * imaginary,
        (yy - xx) * (a * a - b * b) + 4 * yx * a * b,
        d * real - c * imaginary,
    )
