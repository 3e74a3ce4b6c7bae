"""Readers turn image files into arrays that can be read by window."""

from cellflow.hooks import Offer, hookimpl

DICOM_SUFFIXES = (".dcm", ".dicom")
INDEX_SUFFIXES = (".ndpis", ".afi")
"""Text files that list one slide file per channel."""
_TIFF_SUFFIXES = (".tif", ".tiff", ".btf", ".tf2", ".tf8")
OME_TIFF_SUFFIXES = tuple(f".ome{suffix}" for suffix in _TIFF_SUFFIXES)

# Run directories hash the reader names, so they must not change.
_READERS = {
    "tiff": ("sniffing:TiffReader", (".svs", ".ndpi", *_TIFF_SUFFIXES, ".qptiff")),
    "picture": ("sniffing:RasterReader", (".png", ".jpg", ".jpeg", ".jfif", ".bmp")),
    "ome-zarr": ("ome_zarr:OmeZarrReader", (".zarr",)),
    "dicom": ("dicom:DicomReader", DICOM_SUFFIXES),
    "czi": ("czi:CziReader", (".czi",)),
    "nd2": ("nd2:Nd2Reader", (".nd2",)),
    "openslide": ("open_slide:OpenSlideReader", (".mrxs", ".scn", ".bif")),
    "lif": ("library_formats:LifReader", (".lif",)),
    "mcd": ("library_formats:McdReader", (".mcd",)),
    "isyntax": ("library_formats:ISyntaxReader", (".isyntax",)),
    "slideio": ("library_formats:SlideIoReader", (".vsi", ".zvi")),
    "channel-files": ("channel_reader:ChannelFilesReader", INDEX_SUFFIXES),
}
FILE_SUFFIXES = tuple(
    suffix for _, suffixes in _READERS.values() for suffix in suffixes if suffix != ".zarr"
)
"""The suffixes of the built-in formats that are files and not directories."""


@hookimpl
def cellflow_stages() -> list[Offer]:
    return [
        Offer("reader", name, f"cellflow.readers.{target}", suffixes=suffixes)
        for name, (target, suffixes) in _READERS.items()
    ]
