"""Segment the leaf and its lesions, in CIELAB pixels at the working size."""

import cv2
import numpy as np

_BORDER_PX = 4
_BLACK, _DARK = 7, 14
_FOLIAGE_A, _FOLIAGE_B = -12, 12
_MIN_CONTRAST = 4.0
_MIN_LEAF_FRACTION = 0.01
_GLARE = 20


def make_disc(radius_px: int) -> np.ndarray:
    return cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * radius_px + 1,) * 2)


def segment_leaf(lab: np.ndarray) -> np.ndarray:
    """Return the largest component that differs from the background, filled and eroded by 2 px."""
    smooth = cv2.GaussianBlur(lab, (0, 0), 1.5)
    tint = _subtract_background(smooth[..., 1:], _estimate_background(smooth))
    contrast = np.hypot(tint[..., 0], tint[..., 1]) * (smooth[..., 0] > _BLACK)
    otsu = cv2.threshold(contrast.clip(0, 30).astype(np.uint8), 0, 1, cv2.THRESH_OTSU)[0]
    core = _keep_largest_component(contrast > max(otsu, _MIN_CONTRAST))
    if core.mean() < _MIN_LEAF_FRACTION:
        return np.zeros_like(core)
    # Shaded and necrotic tissue has less contrast than the core, but has its hue or is green.
    same_hue = (tint @ np.median(tint[core], axis=0) > 0) & (smooth[..., 0] > _DARK)
    is_foliage = same_hue | (tint[..., 0] < -_MIN_CONTRAST)
    faint = is_foliage & (
        contrast > max(_MIN_CONTRAST, 2.5 * _estimate_background_contrast(contrast, core))
    )
    mask = cv2.morphologyEx((faint | core).view(np.uint8), cv2.MORPH_OPEN, make_disc(2))
    mask = cv2.morphologyEx(
        _keep_largest_component(mask).view(np.uint8), cv2.MORPH_CLOSE, make_disc(3)
    )
    outlines, _ = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    return cv2.erode(cv2.drawContours(mask, outlines, -1, 1, cv2.FILLED), make_disc(2)).view(bool)


def segment_lesions(lab: np.ndarray, leaf: np.ndarray, *, greenness: float = 0.4) -> np.ndarray:
    """Return the tissue with less than the fraction `greenness` of the healthy greenness."""
    if not leaf.any():
        return leaf
    lightness, a, b = cv2.split(blur_within_mask(lab, leaf, 1.0))
    green = -a / (lightness + 16)  # invariant to shading
    healthy = max(np.percentile(green[leaf], 75), 0.1)
    glare = (lightness > np.median(lightness[leaf]) + _GLARE) & (a < 0) & (b < np.median(b[leaf]))
    necrotic = leaf & (green < greenness * healthy) & (lightness > _DARK) & ~glare
    return cv2.morphologyEx(necrotic.view(np.uint8), cv2.MORPH_OPEN, make_disc(1)).view(bool)


def blur_within_mask(image: np.ndarray, mask: np.ndarray, sigma_px: float) -> np.ndarray:
    """Apply a Gaussian blur to which no pixel outside `mask` contributes."""
    weight = mask.astype(np.float32)
    total = cv2.GaussianBlur(image * weight[..., None], (0, 0), sigma_px)
    return np.atleast_3d(total) / cv2.GaussianBlur(weight, (0, 0), sigma_px)[..., None].clip(1e-6)


def _estimate_background(lab: np.ndarray) -> np.ndarray:
    """Return the median (a, b) of the border without shadow and foliage, or else neutral grey."""
    inner = np.zeros(lab.shape[:2], bool)
    inner[_BORDER_PX:-_BORDER_PX, _BORDER_PX:-_BORDER_PX] = True
    lightness, a, b = lab[~inner].T
    is_background = (lightness >= 0.5 * np.percentile(lightness, 90)) & (
        (a > _FOLIAGE_A) | (b < _FOLIAGE_B)
    )
    return (
        np.median([a[is_background], b[is_background]], axis=1)
        if is_background.mean() > 0.15
        else np.zeros(2, np.float32)
    )


def _subtract_background(ab: np.ndarray, background: np.ndarray) -> np.ndarray:
    """Subtract the background's chroma at any shading, which scales it towards grey."""
    projection = (ab @ background / max(background @ background, 1e-6)).clip(0, 1.3)
    return ab - projection[..., None] * background


def _estimate_background_contrast(contrast: np.ndarray, core: np.ndarray) -> float:
    """Return the 70th percentile of `contrast` outside the leaf's dilated convex hull."""
    hull = np.zeros(core.shape, np.uint8)
    cv2.fillConvexPoly(hull, cv2.convexHull(cv2.findNonZero(core.view(np.uint8))), 1)
    outside = cv2.dilate(hull, make_disc(4)) == 0
    return float(np.percentile(contrast[outside], 70)) if outside.any() else 0.0


def _keep_largest_component(mask: np.ndarray) -> np.ndarray:
    count, labels, statistics, _ = cv2.connectedComponentsWithStats(mask.view(np.uint8))
    return labels == (1 + statistics[1:, cv2.CC_STAT_AREA].argmax() if count > 1 else 1)
