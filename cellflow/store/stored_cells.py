"""Read a partition's stored results, and copy them without a pipeline."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from cellflow.arrays.cell_batch import CellBatch
from cellflow.store import files, masks
from cellflow.store.records import ImageRecord, Partition
from cellflow.store.run_directory import RunDirectory
from cellflow.store.tables import TableSchema


def load_stored_cells(
    directory: RunDirectory, partition: Partition, schema: TableSchema
) -> dict[str, CellBatch]:
    """Return the stored cells of each image of a batch that has any, with the columns of `schema`.

    They come from the partition itself once it is committed, and until then from its source.
    """
    if not partition.has_masks:
        return {}
    stored = _load_source(directory, partition)
    table = masks.read_file(directory.get_masks_path(stored.name))
    by_image = dict(_split_cells(masks.from_arrow(table, len(schema.values)), stored.segmented))
    if any(record.stage_fingerprints[1:] for record in partition.images):
        cells = CellBatch.join([by_image[record.image] for record in stored.finished])
        table = masks.read_file(directory.get_table_path(stored.name))
        by_image.update(_split_cells(schema.fill(cells, table), stored.finished))
    # A moved image has a former name there, and its new one may be that of another file.
    by_file = {(r.image, r.signature): by_image[r.image] for r in stored.segmented}
    return {
        record.image: by_file[name, record.signature]
        for record in partition.segmented
        for name in reversed(record.names)
        if (name, record.signature) in by_file
    }


def _load_source(directory: RunDirectory, partition: Partition) -> Partition:
    path = directory.get_record_path(partition.name)
    path = path if files.path_exists(path) else directory.get_record_path(partition.source)
    return Partition.from_json(path.read_bytes())


def _split_cells(
    cells: CellBatch, records: Sequence[ImageRecord]
) -> Iterator[tuple[str, CellBatch]]:
    start = 0
    for record in records:
        yield record.image, cells.take(np.arange(start, start + record.row_count))
        start += record.row_count


def copy_table(
    directory: RunDirectory,
    partition: Partition,
    schema: TableSchema,
    target: Path,
    transform: Callable[[pa.Table, int], pa.Table] = lambda table, start: table,
) -> None:
    """Write the stored rows of a partition's images to `target`, converted to `schema`.

    `transform` is first applied to each stored row group, with the index of its first row.
    """
    stored = _load_source(directory, partition)
    index_by_image = {record.image: index for index, record in enumerate(partition.finished)}
    indices = np.array([index_by_image.get(record.image, -1) for record in stored.finished])
    ends, start = np.cumsum([record.row_count for record in stored.finished]), 0
    with (
        pq.ParquetFile(directory.get_table_path(stored.name)) as source,
        files.open_atomic(target, directory.scratch) as file,
        schema.open_writer(file) as writer,
    ):
        # Row groups stay aligned with those of a slide's masks.
        for group in range(source.num_row_groups):
            table = transform(source.read_row_group(group, use_threads=False), start)
            rows = indices[np.searchsorted(ends, np.arange(start, start + len(table)), "right")]
            start += len(table)
            table, rows = table.filter(rows >= 0), rows[rows >= 0]
            writer.write_table(schema.convert_table(table, partition.finished, rows))
