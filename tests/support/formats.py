"""Writers of small files in scanner formats, with only the fields that the readers need."""

import struct
import zlib
from xml.sax.saxutils import quoteattr

import cv2
import imagecodecs
import numpy as np
import pytest
import tifffile

TRANSFER_SYNTAXES = {
    "implicit": "",
    "raw": ".1",
    "jpeg": ".4.50",
    "jpegls": ".4.80",
    "jpeg2k": ".4.90",
}
TRANSFER_SYNTAXES["jpegxl"] = ".4.201"  # replaced after writing, since pydicom refuses the real one
LABEL_IMAGE = np.full((80, 90, 3), (255, 0, 0), np.uint8)


def downsample_image(image, factor):
    return cv2.resize(image, None, fx=1 / factor, fy=1 / factor, interpolation=cv2.INTER_AREA)


def pad_to_multiple(image, side):
    return np.pad(np.atleast_3d(image), [*((0, -n % side) for n in image.shape[:2]), (0, 0)])


def split_into_tiles(image, side):
    """Return zero-padded tiles, keyed by (top, left)."""
    image = pad_to_multiple(image, side)
    corners = [(y, x) for y in range(0, len(image), side) for x in range(0, image.shape[1], side)]
    return {(y, x): image[y : y + side, x : x + side].copy() for y, x in corners}


def make_dicom_dataset(**values):
    dataset = pytest.importorskip("pydicom").Dataset()
    dataset.update(values)
    return dataset


def write_dicom(
    path, image, *, frames=None, codec="raw", mpp=0.5, table="basic", fragment_count=1, **changes
):
    """`frames` are pixels in the order of a full tiling, or (top, left, optical path, pixels)."""
    pydicom = pytest.importorskip("pydicom")
    frames = frames or list(split_into_tiles(image, 64).values())
    sparse = isinstance(frames[0], tuple)
    pixels = [frame[3] for frame in frames] if sparse else frames
    rows, columns, samples = pixels[0].shape
    measures = make_dicom_dataset(PixelSpacing=[mpp / 1e3] * 2)
    values = {
        "SOPClassUID": "1.2.840.10008.5.1.4.1.1.77.1.6",
        "SOPInstanceUID": pydicom.uid.generate_uid(entropy_srcs=[str(path)]),
        "SeriesInstanceUID": "1.2.3",
        "ReferencedSeriesSequence": [make_dicom_dataset(SeriesInstanceUID="9.9")],
        "ImageType": ["ORIGINAL", "PRIMARY", "VOLUME", "NONE"],
        "DimensionOrganizationType": "TILED_SPARSE" if sparse else "TILED_FULL",
        "TotalPixelMatrixRows": image.shape[0],
        "TotalPixelMatrixColumns": image.shape[1],
        "Rows": rows,
        "Columns": columns,
        "SamplesPerPixel": samples,
        "BitsAllocated": 8 * image.itemsize,
        "PixelRepresentation": 0,
        "PhotometricInterpretation": "MONOCHROME2" if samples == 1 else "RGB",
        "NumberOfFrames": len(frames),
        "OpticalPathSequence": [make_dicom_dataset(OpticalPathIdentifier="1")],
        "SharedFunctionalGroupsSequence": [make_dicom_dataset(PixelMeasuresSequence=[measures])],
    }
    if sparse:
        values["PerFrameFunctionalGroupsSequence"] = [
            _make_frame_position(*frame[:3]) for frame in frames
        ]
    if codec == "jpeg" and samples == 3:
        values["PhotometricInterpretation"] = "YBR_FULL_422"
    encode = changes.pop("encode", None)
    data = make_dicom_dataset(**values | changes)
    if codec in ("raw", "implicit"):
        data.add_new("PixelData", "OB", b"".join(frame.tobytes() for frame in pixels))
    else:
        options = {"jpeg": {"level": 95}, "jpeg2k": {"codecformat": "j2k", "level": 0}}.get(codec)
        encode = encode or (lambda x: getattr(imagecodecs, f"{codec}_encode")(x, **options or {}))
        _encapsulate_frames(
            data, [encode(frame.squeeze()) for frame in pixels], table, fragment_count
        )
    for sequence in data.iterall():
        sequence.is_undefined_length |= sequence.VR == "SQ" and codec != "raw"
    data.file_meta = pydicom.dataset.FileMetaDataset()
    data.file_meta.TransferSyntaxUID = "1.2.840.10008.1.2" + TRANSFER_SYNTAXES[codec]
    path.parent.mkdir(parents=True, exist_ok=True)
    data.save_as(path, enforce_file_format=True)
    if codec == "jpegxl":
        path.write_bytes(path.read_bytes().replace(b".4.201", b".4.110", 1))
    return path


def _make_frame_position(top, left, optical_path):
    position = make_dicom_dataset(
        RowPositionInTotalImagePixelMatrix=top + 1,
        ColumnPositionInTotalImagePixelMatrix=left + 1,
        ZOffsetInSlideCoordinateSystem=top + left,
    )
    return make_dicom_dataset(
        PlanePositionSlideSequence=[position],
        OpticalPathIdentificationSequence=[make_dicom_dataset(OpticalPathIdentifier=optical_path)],
    )


def _encapsulate_frames(data, streams, table, fragment_count):
    from pydicom import encaps

    if table == "extended":
        stored, *tables = encaps.encapsulate_extended(streams)
        data.ExtendedOffsetTable, data.ExtendedOffsetTableLengths = tables
    else:
        stored = encaps.encapsulate(streams, fragment_count, has_bot=table == "basic")
    data.add_new("PixelData", "OB", stored)


def write_dicom_slide(directory, image, series="1.2.3", name="{}.dcm", **options):
    """Write two pyramid levels, and associated images whose file names sort first."""
    options["SeriesInstanceUID"] = series
    for kind in "LABEL", "OVERVIEW", "THUMBNAIL":
        image_type = ["ORIGINAL", "PRIMARY", kind, "NONE"]
        write_dicom(
            directory / name.format(kind),
            np.tile(LABEL_IMAGE, (5, 5, 1)),
            ImageType=image_type,
            **options,
        )
    reduced = ["DERIVED", "PRIMARY", "VOLUME", "RESAMPLED"]
    half = pad_to_multiple(downsample_image(image, 2), 64)
    write_dicom(directory / name.format("a"), half, mpp=1, ImageType=reduced, **options)
    return write_dicom(directory / name.format("b"), image, **options)


CZI_TYPES = {"u1": (0, 3), "u2": (1, 4), "f4": (2, 8)}  # grey, and colour
CZI_CODECS = {None: 0, "jpegxr": 4, "zstd0": 5, "zstd1": 6}


def write_czi(path, subblocks, names=None, mpp=0.5, compression=None, wells=()):
    """`subblocks` are (pixels, top, left, position), with a position such as {"S": 1, "C": 0}.

    A position may also set the logical size (`covers`) and a wrong stored size (`declares`).
    """
    pytest.importorskip("czifile")
    start, parts, entries = 32 + 512, bytearray(), b""
    for number, (pixels, top, left, position) in enumerate(subblocks):
        pixels, position = np.atleast_3d(pixels), {"C": 0, "M": number} | position
        stored = position.pop("declares", pixels.shape)
        height, width, *_ = position.pop("covers", stored)
        axes = [("X", left, width, stored[1]), ("Y", top, height, stored[0])]
        axes += [(axis, at, 1, 1) for axis, at in position.items() if at is not None]
        kind = CZI_TYPES[pixels.dtype.str[1:]][pixels.shape[2] == 3]
        fields = kind, start + len(parts), CZI_CODECS[compression], len(axes)
        entry = struct.pack("<2siq4xi6xi", b"DV", *fields)
        entry += b"".join(struct.pack("<4sii4xi", axis.encode(), *rest) for axis, *rest in axes)
        data = _encode_czi_pixels(pixels, compression)
        head = struct.pack("<8xq", len(data)) + entry.ljust(240, b"\0")
        parts += _pack_czi_segment("ZISRAWSUBBLOCK", head + data)
        entries += entry
    xml = _build_czi_metadata(names or {}, mpp, wells)
    metadata = _pack_czi_segment("ZISRAWMETADATA", struct.pack("<i252x", len(xml)) + xml)
    table = _pack_czi_segment("ZISRAWDIRECTORY", struct.pack("<i124x", len(subblocks)) + entries)
    end = start + len(parts)
    head = struct.pack("<i48xqq444x", 1, end + len(metadata), end)
    path.write_bytes(_pack_czi_segment("ZISRAWFILE", head) + parts + metadata + table)
    return path


def _pack_czi_segment(name, data):
    padded_size = -(-len(data) // 32) * 32
    return struct.pack("<16sqq", name.encode(), padded_size, len(data)) + data.ljust(
        padded_size, b"\0"
    )


def _encode_czi_pixels(pixels, compression):
    if compression == "jpegxr":
        stream = imagecodecs.jpegxr_encode(np.ascontiguousarray(pixels), level=1.0)
        return stream.replace(b"wv\x8d\xc9\x0d", b"wv\x8d\xc9\x0c", 1)  # 24 bits: RGB to BGR
    data = pixels[..., ::-1].tobytes()
    if compression == "zstd1" and pixels.itemsize == 2:  # the low bytes, and then the high
        return b"\3\1\1" + imagecodecs.zstd_encode(data[::2] + data[1::2], level=1)
    if compression:
        return b"\1" * (compression == "zstd1") + imagecodecs.zstd_encode(data, level=1)
    return data


def _build_czi_metadata(names, mpp, wells):
    channels = "".join(f"<Channel Name={quoteattr(name)}/>" for name in names.values())
    scenes = "".join(
        f'<Scene Index="{index}"><Shape Name="{well}"><RowIndex>1</RowIndex></Shape></Scene>'
        for index, well in enumerate(wells)
    )
    sizes = "".join(f'<Distance Id="{a}"><Value>{mpp * 1e-6}</Value></Distance>' for a in "XY")
    return (
        f"<ImageDocument><Metadata><Information><Image><Dimensions><Channels>{channels}</Channels>"
        f"<S><Scenes>{scenes}</Scenes></S></Dimensions></Image></Information>"
        f"<Scaling><Items>{sizes}</Items></Scaling></Metadata></ImageDocument>"
    ).encode()


def write_nd2(path, frames, loops=(), names=("DAPI",), mpp=0.5, *, compressed=False, **attributes):
    """`frames` is (frame, y, x, component), and `loops` are (letter, count), outermost first."""
    pytest.importorskip("nd2")
    count, height, width, components = frames.shape
    plane = {"uiCompCount": components // len(names), "pFluorescentProbe": {"m_sName": "dye"}}
    planes = {f"a{index}": plane | {"sDescription": name} for index, name in enumerate(names)}
    fields = {
        "uiWidth": width,
        "uiWidthBytes": frames[0, 0].nbytes,
        "uiHeight": height,
        "uiComp": components,
        "uiBpcInMemory": 8 * frames.itemsize,
        "uiBpcSignificant": 8 * frames.itemsize,
        "uiSequenceCount": count,
        "eCompression": 0 if compressed else 2,
    }
    metadata = {"bCalibrated": bool(mpp), "dCalibration": mpp or 1.0}
    metadata["sPicturePlanes"] = {"uiCount": len(names), "sPlaneNew": planes}
    chunks = {
        "ImageAttributesLV!": _pack_nd2_variant("SLxImageAttributes", fields | attributes),
        "ImageMetadataSeqLV|0!": _pack_nd2_variant("SLxPictureMetadata", metadata),
    }
    if loops:
        chunks["ImageMetadataLV!"] = _pack_nd2_variant(
            "SLxExperiment", _build_nd2_experiment(*loops)
        )
    for index, frame in enumerate(frames):
        data = zlib.compress(frame.tobytes()) if compressed else frame.tobytes()
        chunks[f"ImageDataSeq|{index}!"] = bytes(8) + data
    content = _pack_nd2_chunk("ND2 FILE SIGNATURE CHUNK NAME01!", b"Ver3.0".ljust(64, b"\0"), 32)
    table = b""
    for name, data in chunks.items():
        table += name.encode() + struct.pack("<QQ", len(content), len(data))
        content += _pack_nd2_chunk(name, data, 4072)
    table += b"ND2 CHUNK MAP SIGNATURE 0000001!" + struct.pack("<Q", len(content))
    path.write_bytes(content + _pack_nd2_chunk("ND2 FILEMAP SIGNATURE NAME 0001!", table, 32))
    return path


def _pack_nd2_chunk(name, data, name_bytes):
    head = struct.pack("<IIQ", 0x0ABECEDA, name_bytes, len(data))
    return head + name.encode().ljust(name_bytes, b"\0") + data


def _build_nd2_experiment(loop, *inner):
    letter, count = loop
    points = {f"i{n:010}": {"dPosX": float(n)} for n in range(count if letter == "P" else 1)}
    settings = {"uiCount": count, "dStart": 0.0, "dPeriod": 1.0, "dDuration": 1.0, "Points": points}
    level = {"eType": {"T": 1, "P": 2, "Z": 4}[letter], "uLoopPars": settings}
    return level | (
        {"ppNextLevelEx": {"i0000000000": _build_nd2_experiment(*inner)}} if inner else {}
    )


def _pack_nd2_variant(name, value):
    kind = {bool: 1, int: 3, float: 6, str: 8, dict: 11}[type(value)]
    head = bytes([kind, len(name) + 1]) + f"{name}\0".encode("utf-16-le")
    if isinstance(value, dict):
        body = b"".join(_pack_nd2_variant(*pair) for pair in value.items())
        sizes = struct.pack("<IQ", len(value), len(head) + 12 + len(body))
        return head + sizes + body + bytes(8 * len(value))
    if isinstance(value, str):
        return head + f"{value}\0".encode("utf-16-le")
    return head + struct.pack({1: "<?", 3: "<I", 6: "<d"}[kind], value)


def write_mrxs(path, image, top=2, left=4, absent=(), side=64):
    """`top` and `left` count the unscanned tiles before the image. `absent` are tile corners.

    `side` is the size that is declared for a tile.
    """
    pytest.importorskip("openslide")
    directory = path.with_suffix("")
    directory.mkdir(parents=True)
    cv2.imwrite(str(directory / "preview.jpg"), LABEL_IMAGE)
    (directory / "preview.jpg").rename(path)
    across, down, data, records = 16, 12, b"", b""
    for (y, x), tile in split_into_tiles(image, 64).items():
        if (y, x) not in absent:
            stream = imagecodecs.png_encode(tile)
            number = (top + y // 64) * across + left + x // 64
            records += struct.pack("<4i", number, len(data), len(stream), 0)
            data += stream
    (directory / "Data0000.dat").write_bytes(data)
    start = len(head := b"01.02" + b"a" * 32)
    pointers = [start + 8, start + 8, start + 12, 0, start + 20, len(records) // 16, 0]
    (directory / "Index.dat").write_bytes(head + struct.pack("<7i", *pointers) + records)
    settings = f"""[GENERAL] SLIDE_ID={"a" * 32} IMAGENUMBER_X={across} IMAGENUMBER_Y={down}
        OBJECTIVE_MAGNIFICATION=20 [HIERARCHICAL] HIER_COUNT=1 NONHIER_COUNT=1 INDEXFILE=Index.dat
        HIER_0_NAME=Slide~zoom~level HIER_0_COUNT=1 HIER_0_VAL_0_SECTION=L0
        NONHIER_0_NAME=Other NONHIER_0_COUNT=1 NONHIER_0_VAL_0=Nothing
        [DATAFILE] FILE_COUNT=1 FILE_0=Data0000.dat
        [L0] OVERLAP_X=0 OVERLAP_Y=0 MICROMETER_PER_PIXEL_X=0.5 MICROMETER_PER_PIXEL_Y=0.5
        IMAGE_FORMAT=PNG IMAGE_FILL_COLOR_BGR=16777215 IMAGE_CONCAT_FACTOR=0
        DIGITIZER_WIDTH={side} DIGITIZER_HEIGHT={side}"""
    (directory / "Slidedat.ini").write_text("\n".join(settings.split()).replace("~", " "))
    return path


_PAGE = {"tile": (64, 64), "compression": "zlib", "metadata": None}


def write_scn(path, scans):
    """`scans` are (pixels, top, left), with 500 nm to a pixel. The label comes first."""
    pytest.importorskip("openslide")
    pages, images = [], ""
    for index, (image, top, left) in enumerate([(LABEL_IMAGE, 0, 0), *scans]):
        height, width = image.shape[:2] if index else (8000, 9000)
        levels = ""
        for level in image, downsample_image(image, 2):
            size = f'sizeX="{level.shape[1]}" sizeY="{level.shape[0]}"'
            levels += f'<dimension {size} ifd="{len(pages)}"/>'
            pages.append(level)
        images += (
            f'<image><pixels>{levels}</pixels><view sizeX="{500 * width}" sizeY="{500 * height}" '
            f'offsetX="{500 * left}" offsetY="{500 * top}"/><scanSettings><objectiveSettings>'
            "<objective>20</objective></objectiveSettings><illuminationSettings>"
            "<illuminationSource>brightfield</illuminationSource></illuminationSettings>"
            "</scanSettings></image>"
        )
    xml = (
        '<?xml version="1.0"?><scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">'
        f'<collection sizeX="4500000" sizeY="4000000">{images}</collection></scn>'
    )
    with tifffile.TiffWriter(path, bigtiff=True) as file:
        for page in pages:
            file.write(page, description=xml, resolution=(2e4, 2e4), resolutionunit=3, **_PAGE)
    return path


def write_bif(path, image):
    pytest.importorskip("openslide")
    xmp = b'<iScan Magnification="20" ScanRes="0.5"/>'
    with tifffile.TiffWriter(path, bigtiff=True) as file:
        file.write(
            LABEL_IMAGE, description="Label Image", extratags=[(700, 1, len(xmp), xmp)], **_PAGE
        )
        file.write(image, description="level=0 mag=20 quality=90", **_PAGE)
        file.write(downsample_image(image, 2), description="level=1 mag=10 quality=90", **_PAGE)
    return path


def write_philips(path, image):
    """The sides of `image` are multiples of 64, as a scanner's are of its tiles."""

    def format_attribute(name, content):
        return f'<Attribute Name="{name}">{content}</Attribute>'

    def format_spacing(mpp):
        return format_attribute(
            "DICOM_PIXEL_SPACING", f"&quot;{mpp / 1e3}&quot; &quot;{mpp / 1e3}&quot;"
        )

    levels = "".join(
        f'<DataObject ObjectType="PixelDataRepresentation">{format_spacing(mpp)}</DataObject>'
        for mpp in (0.5, 1, 2)
    )
    levels = format_attribute("PIIM_PIXEL_DATA_REPRESENTATION_SEQUENCE", f"<Array>{levels}</Array>")
    slide = format_attribute("PIM_DP_IMAGE_TYPE", "WSI") + format_spacing(0.5) + levels
    slide = f'<Array><DataObject ObjectType="DPScannedImage">{slide}</DataObject></Array>'
    xml = (
        '<?xml version="1.0" encoding="UTF-8" ?><DataObject ObjectType="DPUfsImport">'
        f"{format_attribute('PIM_DP_SCANNED_IMAGES', slide)}</DataObject>"
    )
    with tifffile.TiffWriter(path) as file:
        file.write(image, description=xml, software="Philips DP v1.0", **_PAGE)
        for factor in 2, 4:
            file.write(pad_to_multiple(downsample_image(image, factor), 64), subfiletype=1, **_PAGE)
        for title in "Macro", "Label":
            file.write(np.tile(LABEL_IMAGE, (3, 3, 1)), description=title, metadata=None)
    return path


def write_ome_set(directory, stack, *, companion=False, stem="a"):
    """A file for each time and channel of `stack`, which is (time, channel, z, y, x)."""
    times, channels, depth, height, width = stack.shape
    names = {(t, c): f"{stem}_t{t}_c{c}.ome.tif" for t in range(times) for c in range(channels)}
    runs = "".join(
        f'<TiffData FirstT="{t}" FirstC="{c}" IFD="0" PlaneCount="{depth}">'
        f"<UUID FileName={quoteattr(name)}>urn:{stem[0]}{t}{c}</UUID></TiffData>"
        for (t, c), name in names.items()
    )
    image = (
        f'<Image><Pixels DimensionOrder="XYZCT" SizeT="{times}" SizeC="{channels}" '
        f'SizeZ="{depth}" SizeY="{height}" SizeX="{width}" PhysicalSizeX="0.5">'
        + "".join(f'<Channel Name="{name}"/>' for name in ("DAPI", "FITC", "Cy5")[:channels])
        + f"{runs}</Pixels></Image>"
    )
    directory.mkdir(parents=True, exist_ok=True)
    wrapped = '<?xml version="1.0"?><OME UUID="urn:{}">{}</OME>'.format
    if companion:
        (directory / "a.companion.ome").write_text(wrapped("all", image))
        image = '<BinaryOnly MetadataFile="a.companion.ome" UUID="urn:all"/>'
    for (t, c), name in names.items():
        xml = wrapped(f"{stem[0]}{t}{c}", image)
        tifffile.imwrite(
            directory / name, stack[t, c], description=xml, metadata=None, photometric="minisblack"
        )
    return [directory / name for name in names.values()]


def write_lif(path, stack):
    """`stack` is uint16 (t, z, channel, y, x)."""
    _, _, _, height, width = stack.shape
    lengths = {1: (width - 1) * 5e-7, 2: (height - 1) * 5e-7, 3: 1, 4: 1}
    dimensions = "".join(
        f'<DimensionDescription DimID="{number}" NumberOfElements="{stack.shape[axis]}" Origin="0" '
        f'Length="{lengths[number]}" Unit="m" BytesInc="{stack.strides[axis]}" BitInc="0"/>'
        for number, axis in ((1, 4), (2, 3), (3, 1), (4, 0))
    )
    channels = "".join(
        '<ChannelDescription DataType="0" ChannelTag="0" Resolution="12" Min="0" Max="4095" '
        'NameOfMeasuredQuantity="" Unit="" LUTName="Gray" IsLUTInverted="0" BitInc="0" '
        f'BytesInc="{index * stack.strides[2]}"><ChannelProperty><Key>DyeName</Key>'
        f"<Value>{name}</Value></ChannelProperty></ChannelDescription>"
        for index, name in enumerate(["DAPI", "FITC"])
    )
    xml = (
        '<LMSDataContainerHeader Version="2"><Element Name="root"><Children><Element Name="a">'
        f"<Data><Image><ImageDescription><Channels>{channels}</Channels><Dimensions>{dimensions}"
        f'</Dimensions></ImageDescription></Image></Data><Memory Size="{stack.nbytes}" '
        'MemoryBlockID="M"/></Element></Children></Element></LMSDataContainerHeader>'
    )
    header = struct.pack("<IIBI", 0x70, 2 * len(xml) + 5, 0x2A, len(xml)) + xml.encode("utf-16-le")
    block = struct.pack("<IIBQBI", 0x70, 16, 0x2A, stack.nbytes, 0x2A, 1) + "M".encode("utf-16-le")
    path.write_bytes(header + block + stack.tobytes())
    return path


def write_mcd(path, image):
    """`image` is float32 (y, x, 2)."""
    y, x = np.indices(image.shape[:2], np.float32)
    data = np.dstack([x, y, 0 * x, image]).tobytes()
    channels = "".join(
        f"<AcquisitionChannel><AcquisitionID>1</AcquisitionID><OrderNumber>{index}</OrderNumber>"
        f"<ChannelName>{name}</ChannelName><ChannelLabel>{label}</ChannelLabel></AcquisitionChannel>"
        for index, (name, label) in enumerate(
            [*zip("XYZ", "XYZ", strict=True), ("Er(170)", "CD3"), ("Ir(191)", "DNA1")]
        )
    )
    height, width, _ = image.shape
    fields = {"ID": 1, "AcquisitionROIID": 1, "MaxX": width, "MaxY": height, "ValueBytes": 4}
    fields |= {"DataStartOffset": 0, "DataEndOffset": len(data)}
    fields |= {f"AblationDistanceBetweenShots{axis}": 1 for axis in "XY"}
    acquisition = "".join(f"<{key}>{value}</{key}>" for key, value in fields.items())
    xml = (
        "<MCDSchema><Slide><ID>0</ID></Slide><Panorama><ID>1</ID><SlideID>0</SlideID></Panorama>"
        "<AcquisitionROI><ID>1</ID><PanoramaID>1</PanoramaID></AcquisitionROI>"
        f"<Acquisition>{acquisition}</Acquisition>{channels}</MCDSchema>"
    )
    path.write_bytes(data + xml.encode("utf-16-le"))
    return path
