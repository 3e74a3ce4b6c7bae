"""Export one GeoJSON FeatureCollection per image, in QuPath's schema."""

import itertools
import json
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa
import pyarrow.compute as pc

from cellflow.errors import CellflowError
from cellflow.export.cell_table import TableExporter, get_model_classes, iter_batches
from cellflow.export.geojson_features import format_features
from cellflow.export.outlines import iter_partition_outlines
from cellflow.readers.qupath_frame import QuPathFrame
from cellflow.segment.given.files import EXPORT_PREFIX, format_export_suffix, is_unmodified_export
from cellflow.stages import Destination
from cellflow.store import aggregation, commit, export_metadata
from cellflow.store.records import ImageRecord, Partition
from cellflow.store.results import Run

_FEATURE_SEPARATOR = ",\n"


class GeoJsonExporter(TableExporter):
    """Outlines, classes and measurements for QuPath, as one GeoJSON file per image."""

    measurements: tuple[str, ...] = ("*_area_??2",)
    """The features to write. The default is few, because QuPath holds all of them in memory."""

    def export(self, run: Run, destination: Destination) -> Path:  # type: ignore[override]
        columns, classes = self.select_schema(run).names, get_model_classes(run)
        paths = destination.get_image_files(".geojson")
        export_metadata.update_index(
            destination.path, (record for _, record in run.finished.values())
        )
        export_metadata.write_source(destination.path, run.directory)
        for partition in commit.load_partitions(run.directory):
            if not partition.has_table:
                continue
            chunks = _iter_feature_chunks(run, partition, columns, classes)
            for image, group in itertools.groupby(chunks, lambda pair: pair[0]):
                annotations = _format_annotations(run, run.finished[image][1])
                with destination.open(paths[image]) as file:
                    _write_collection(file, itertools.chain((c for _, c in group), annotations))
            for record in partition.finished:
                if not record.cell_count:
                    with destination.open(paths[record.image]) as file:
                        _write_collection(file, ())
        return destination.path

    def is_own_output(self, path: Path) -> bool:
        return path.is_file() and is_unmodified_export(path)


def _iter_cells_with_outlines(
    run: Run, partition: Partition, columns: list[str]
) -> Iterator[tuple[pa.RecordBatch, pa.Table]]:
    """Yield batches of the partition's table, each with the outlines of the same cells."""
    table_path = run.directory.get_table_path(partition.name)
    error = CellflowError(f"the run in {run.directory.root} is unfinished; let it finish first")
    if not table_path.exists():
        raise error
    outlines = iter_partition_outlines(run.directory.get_masks_path(partition.name), partition)
    buffered = next(outlines, pa.table({"x": pa.array([], pa.float64())}))
    for batch in iter_batches([table_path], columns):
        while len(buffered) < len(batch) and (next_outlines := next(outlines, None)):
            buffered = pa.concat_tables([buffered, next_outlines])
        batch_outlines, buffered = buffered[: len(batch)], buffered[len(batch) :]
        if not batch_outlines["x"].equals(pa.chunked_array([batch["x"]])):
            raise error
        yield batch, batch_outlines


def _iter_feature_chunks(
    run: Run, partition: Partition, columns: list[str], classes: list[str]
) -> Iterator[tuple[str, pa.Buffer]]:
    """Yield each image's name with the text of some of its features."""
    frames = {r.image: QuPathFrame.from_image(r.path, r.scene) for r in partition.finished}
    for cells, outlines in _iter_cells_with_outlines(run, partition, columns):
        image_runs = pc.run_end_encode(cells["image"])
        images, offsets = image_runs.values.to_pylist(), [0, *image_runs.run_ends.to_pylist()]
        # Consecutive images with one frame, which is usually all of them, are formatted together.
        texts, index = [], 0
        for frame, group in itertools.groupby(images, frames.__getitem__):
            rows = slice(offsets[index], offsets[index := index + len(list(group))])
            texts.append(format_features(cells[rows], outlines[rows], classes, frame))
        features = pa.ListArray.from_arrays(offsets, pa.concat_arrays(texts))
        for image, text in zip(images, pc.binary_join(features, _FEATURE_SEPARATOR), strict=True):
            yield image, text.as_buffer()


def _format_annotations(run: Run, record: ImageRecord) -> Iterator[bytes]:
    """Yield a feature for each aggregator outline. It has no class, so training ignores it."""
    for name, outline in aggregation.load_outlines(run.directory, record).items():
        import shapely

        frame = QuPathFrame.from_image(record.path, record.scene)
        outline = shapely.transform(outline, frame.to_qupath)
        geometry = shapely.geometry.mapping(shapely.transform(outline, lambda xy: xy.round(2)))
        plane = {"plane": {"c": -1, "z": 0, "t": frame.time}} if frame.time else {}
        properties = {"objectType": "annotation", "name": name, "isLocked": True}
        feature = {"type": "Feature", "geometry": geometry | plane, "properties": properties}
        yield json.dumps(feature, separators=(",", ":")).encode()


def _write_collection(file: BinaryIO, chunks: Iterable[pa.Buffer | bytes]) -> None:
    file.write(EXPORT_PREFIX)
    checksum = 0
    for index, chunk in enumerate(chunks):
        for data in (_FEATURE_SEPARATOR.encode() if index else b"", chunk):
            file.write(data)
            checksum = zlib.crc32(data, checksum)
    file.write(format_export_suffix(checksum))
