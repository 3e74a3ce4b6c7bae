"""Convert pixel sizes to micrometres, and reject screen and printer resolutions."""

import math

INCH_UM = 25_400.0
_UNIT_SIZES_UM = {
    spelling: size
    for size, spellings in {
        1e-4: ("å", "angstrom"),
        1e-3: ("nm", "nanometer", "nanometre"),
        1.0: ("um", "μm", "\\u00b5m", "micron", "microns", "micrometer", "micrometre"),
        1e3: ("mm", "millimeter", "millimetre"),
        1e4: ("cm", "centimeter", "centimetre"),
        1e6: ("m", "meter", "metre"),
    }.items()
    for spelling in spellings
}
# Converters copy these densities into physical size fields.
_COMMON_DPI = (72, 96, 120, 144, 150, 180, 300, 600, 1200, 2400)
_PRINTER_DPI = (2880, 3000, 3200, 3600, 4000, 4800, 5760, 6400, 7200, 9600)
_MAX_TAG_SIZE_UM = 10.0

type Spacing = tuple[float, float] | None
"""The width and height of a pixel in micrometres."""


def from_size(x: float, y: float, unit: str | None) -> Spacing:
    """Convert a physical pixel size. Return None for an unknown unit or an invalid size."""
    scale = _UNIT_SIZES_UM.get((unit or "").casefold(), 0.0)
    x, y = x * scale, y * scale
    is_valid = 0 < x < math.inf and 0 < y < math.inf
    return (x, y) if is_valid and not _is_dpi(x, _COMMON_DPI) else None


def from_density(x: float, y: float, unit_um: float) -> Spacing:
    """Convert a resolution tag in pixels per unit. Return None unless it is microscopic."""
    spacing = from_size(unit_um / x, unit_um / y, "um") if x > 0 and y > 0 else None
    if spacing is None or spacing[0] >= _MAX_TAG_SIZE_UM or _is_dpi(spacing[0], _PRINTER_DPI):
        return None
    return spacing


def _is_dpi(size_um: float, densities: tuple[int, ...]) -> bool:
    return any(math.isclose(INCH_UM / size_um, dpi, rel_tol=3e-4) for dpi in densities)
