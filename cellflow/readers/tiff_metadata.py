"""Vendor-specific TIFF metadata: pixel size, channel names, bit depth and associated images."""

import re
from collections.abc import Sequence
from xml.etree import ElementTree

from tifffile import RESUNIT, TiffFile, TiffFrame, TiffPage, TiffPageSeries

from cellflow.readers import pixel_size

_UNIT_SIZES_UM: dict[int, float] = {
    RESUNIT.INCH: pixel_size.INCH_UM,
    RESUNIT.CENTIMETER: 1e4,
    RESUNIT.MILLIMETER: 1e3,
    RESUNIT.MICROMETER: 1.0,
}
# Aperio's "header|key = value|..." description, which Motic, Mikroscan and others imitate.
_APERIO_FIELD = re.compile(r"\|\s*([^|=]+?)\s*=([^|;]*)")
_METASERIES_PROPERTY = re.compile(r'<(?:custom-)?prop id="([^"]+)"[^>]*? value="([^"]*)"')
_NUMBER = re.compile(r"\d*[.,]?\d+")
_SEQUENCE_NAME = re.compile(
    r"(page|frame|slice|plane|image|time|field|site|[ztps])?[\W_]*[\d\W]+", re.I
)
NUCLEAR_STAIN = re.compile(r"dapi|hoechst|draq|dna|ir19[13]|19[13]ir", re.I)
_WAVELENGTH_NM = re.compile(r"[3-7]\d\d")
_NDPI_MAGNIFICATION_TAG, _NDPI_CHANNEL_TAG = 65421, 65434
_PHILIPS_SPACING = "Attribute[@Name='DICOM_PIXEL_SPACING']"
_PHILIPS_LEVEL = "DataObject[@ObjectType='PixelDataRepresentation']"


def _parse_description(tiff: TiffFile, page: TiffPage) -> dict[str, str]:
    """Return the key-value pairs of an Aperio-style or MetaSeries (MetaXpress) description."""
    pattern = _METASERIES_PROPERTY if tiff.is_metaseries else _APERIO_FIELD
    return {key: value.strip() for key, value in pattern.findall(page.description[: 1 << 16])[::-1]}


def _parse_number(text: str | None) -> float:
    match = _NUMBER.match(text or "")
    return float(match[0].replace(",", ".")) if match else 0.0


def read_spacing(tiff: TiffFile, page: TiffPage) -> pixel_size.Spacing:
    fields = _parse_description(tiff, page)
    if mpp := _parse_number(fields.get("MPP")):
        return pixel_size.from_size(mpp, mpp, "um")
    if fields.get("spatial-calibration-state") == "on":
        x, y = (_parse_number(fields.get(f"spatial-calibration-{axis}")) for axis in "xy")
        return pixel_size.from_size(x, y, fields.get("spatial-calibration-units"))
    x, y = (_read_density(page, tag) for tag in ("XResolution", "YResolution"))
    unit = (tiff.imagej_metadata or {}).get("unit")
    if unit and x and y and page.resolutionunit not in (RESUNIT.INCH, RESUNIT.CENTIMETER):
        return pixel_size.from_size(1 / x, 1 / y, str(unit))
    return pixel_size.from_density(x, y, _UNIT_SIZES_UM.get(page.resolutionunit, 0.0))


def _read_density(page: TiffPage, tag: str) -> float:
    value = page.tags.valueof(tag, 0)
    if isinstance(value, tuple):
        return value[0] / value[1] if value[1] else 0.0
    return float(value)


def read_bit_depth(tiff: TiffFile, page: TiffPage) -> int | None:
    """Return the smallest bit depth that the description or the tags declare, if it is over 8."""
    fields = _parse_description(tiff, page)
    depths = [_parse_number(fields.get(key)) for key in ("bits-per-pixel", "Acquisition Bit Depth")]
    depths += [page.bitspersample] * isinstance(page.bitspersample, int)
    max_value = page.tags.valueof("MaxSampleValue", 0)
    max_value = max(max_value) if isinstance(max_value, tuple) else max_value
    # Some writers store the brightest pixel in this tag, which is rarely 2**n - 1.
    if isinstance(max_value, int) and not max_value & (max_value + 1):
        depths.append(max_value.bit_length())
    return min((int(depth) for depth in depths if depth > 8), default=None)


def read_channel_names(tiff: TiffFile, series: TiffPageSeries) -> list[str]:
    page = series.keyframe
    if tiff.is_qpi and page.samplesperpixel == 1:
        return [_parse_qpi_name(page.aspage().description) for page in series if page]
    if "C" in series.axes:
        return read_imagej_labels(tiff)[: series.shape[series.axes.index("C")]]
    fields = _parse_description(tiff, page)
    name = fields.get("_IllumSetting_") or fields.get("Dye")
    name = name or (tiff.is_ndpi and page.tags.valueof(_NDPI_CHANNEL_TAG))
    return [name] if name and isinstance(name, str) else []


def _parse_qpi_name(description: str) -> str:
    """Prefer the antibody's target, such as CD8, to the name of its filter, such as Opal 570."""
    root = ElementTree.fromstring(description)
    element = root.find("Biomarker")
    biomarker = "" if element is None else (element.findtext("Name") or element.text or "").strip()
    return root.findtext("Name", "") if biomarker.lower() in ("", "none", "--") else biomarker


def read_imagej_labels(tiff: TiffFile) -> list[str]:
    labels = (tiff.imagej_metadata or {}).get("Labels", [])
    return [label.partition("\n")[0] for label in ([labels] if isinstance(labels, str) else labels)]


def read_page_names(pages: Sequence[TiffPage | TiffFrame]) -> list[str]:
    """Return the pages' PageName tags or short descriptions, if they name distinct channels."""
    full_pages = [page.aspage() for page in pages]
    for tag in ("PageName", "ImageDescription"):
        names = [str(page.tags.valueof(tag, "")).strip() for page in full_pages]
        is_plain = all(re.fullmatch(r"[^\n{<=]{1,64}", name) for name in names)
        # Page numbers and arbitrary descriptions also differ between pages.
        is_sequence = all(map(_SEQUENCE_NAME.fullmatch, names))
        has_stain = any(map(NUCLEAR_STAIN.search, names)) or all(
            map(_WAVELENGTH_NM.fullmatch, names)
        )
        is_channel_list = has_stain or (tag == "PageName" and not is_sequence)
        if is_plain and is_channel_list and len(set(names)) == len(names):
            return names
    return []


def is_specimen(tiff: TiffFile, series: TiffPageSeries) -> bool:
    """Return False for a series that the file marks as a label, macro, thumbnail or mask."""
    page = series.keyframe
    if tiff.is_ndpi:
        return bool(page.tags.valueof(_NDPI_MAGNIFICATION_TAG, 1) > 0)
    if tiff.is_svs or tiff.is_qpi or tiff.is_motic or tiff.is_mikroscan:
        return series is tiff.series[0]
    is_reduced = page.is_reduced and not all(other.keyframe.is_reduced for other in tiff.series)
    return not (is_reduced or page.is_mask)


def parse_philips_xml(xml: str) -> tuple[pixel_size.Spacing, list[int]]:
    """Return the pixel size and the downsampling factor of each level."""
    root = ElementTree.fromstring(xml)
    image = root.find(".//DataObject[Attribute='WSI']")
    image = root if image is None else image
    elements = image.iterfind(f".//{_PHILIPS_LEVEL}/{_PHILIPS_SPACING}")
    sizes = [_parse_philips_spacing(element.text) for element in elements]
    y, x = _parse_philips_spacing(image.findtext(_PHILIPS_SPACING)) or next(iter(sizes), (0, 0))
    return pixel_size.from_size(x, y, "mm"), [round(size[1] / sizes[0][1]) for size in sizes]


def _parse_philips_spacing(text: str | None) -> tuple[float, ...]:
    return tuple(map(float, (text or "").replace('"', " ").split()))
