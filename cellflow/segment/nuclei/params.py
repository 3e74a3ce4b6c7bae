"""Fitted constants of the watershed method, for each kind of signal."""

from typing import NamedTuple


class WatershedParams(NamedTuple):
    """Lengths are in nuclear diameters. Fractions are of the signal above the local background."""

    smoothing: float
    background_radius: float
    near_radius: float
    far_radius: float
    level_blur: float
    near_weight: float
    """Weight of the maximum within `near_radius` in the threshold."""
    mean_weight: float
    """Weight of the local mean in the threshold."""
    far_fraction: float
    """Lower limit of the threshold, as a fraction of the maximum within `far_radius`."""
    hole_area: float
    signal_weight: float
    """Elevation added between the background and the peak signal."""
    elevation_blur: float
    min_drop: float
    """Basins whose saddle is shallower than this are always merged."""
    max_saddle_depth: float
    """Basins whose saddle is deeper than this fraction of their peak are never merged."""
    min_probability: float
    """A candidate's probability must exceed this."""
    bias: float
    weights: dict[str, float]
    """With `bias`, the logistic regression on the features of `candidates`."""


STAIN = WatershedParams(
    smoothing=0.06,
    background_radius=1.0,
    near_radius=0.3,
    far_radius=1.3,
    level_blur=0.7,
    near_weight=0.36,
    mean_weight=0.5,
    far_fraction=0.29,
    hole_area=1.0,
    signal_weight=0.17,
    elevation_blur=0.05,
    min_drop=0.012,
    max_saddle_depth=0.25,
    min_probability=0.3,
    bias=-10.89,
    weights={
        "size": 0.87,
        "size_squared": -1.23,
        "fullness": 12.17,
        "elongation": -0.55,
        "raggedness": -0.26,
        "contact": -5.93,
        "saddle_depth": -2.6,
        "attachment": -1.21,
        "strength": 1.4,
        "prominence": 2.34,
        "contrast": 0.93,
        "sharpness": 0.24,
        "unevenness": 4.39,
    },
)
FLUORESCENCE = WatershedParams(
    smoothing=0.05,
    background_radius=2.0,
    near_radius=0.3,
    far_radius=1.25,
    level_blur=0.5,
    near_weight=0.23,
    mean_weight=0.55,
    far_fraction=0.05,
    hole_area=0.3,
    signal_weight=0.5,
    elevation_blur=0.09,
    min_drop=0.008,
    max_saddle_depth=0.45,
    min_probability=0.43,
    bias=-0.78,
    weights={
        "size": -0.05,
        "size_squared": -1.37,
        "fullness": 6.03,
        "elongation": 0.21,
        "raggedness": -1.53,
        "contact": -6.03,
        "saddle_depth": -6.78,
        "attachment": -0.78,
        "strength": 0.76,
        "prominence": 1.1,
        "contrast": -0.4,
        "sharpness": 0.36,
        "unevenness": -3.46,
    },
)
