"""`cellflow.ingest`: converts images to OME-Zarr."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from cellflow.errors import CellflowError
from cellflow.runner.failures import TaskError, to_task_error
from cellflow.runner.options import RunOptions
from cellflow.runner.pixel_copy import Copier, get_copy_path
from cellflow.runner.planning.input_roots import InputRoots
from cellflow.runner.planning.inputs import NamedFile, list_inputs, name_files
from cellflow.runner.planning.probing import probe_file
from cellflow.runner.run import Inputs, as_paths
from cellflow.runner.tasks.copy_tasks import ImageCopy
from cellflow.runner.tasks.sources import compute_input_signature
from cellflow.store import commit, pixels
from cellflow.store.lock import lock_directory
from cellflow.store.logs import log_to_directory
from cellflow.store.records import ImageRecord
from cellflow.store.run_directory import RunDirectory

_STATE_DIRECTORY = ".ingest"  # hidden, so that a run does not list its partial copies


@dataclass(frozen=True)
class Ingested:
    """The result of `ingest`.

    Attributes
    ----------
    images : dict of str to Path
        The path of each complete copy, by image name.
    copied : list of str
        The images that this call copied.
    failures : dict of str to str
        The error message of each image that could not be copied.
    notes : dict of str to str
        How a copied image was reduced to one plane, such as by a z projection.
    """

    images: dict[str, Path] = field(default_factory=dict)
    copied: list[str] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)
    notes: dict[str, str] = field(default_factory=dict)


def ingest(
    inputs: Inputs,
    out: str | Path,
    client: Any = None,
    *,
    progress: Callable[[float], None] | None = None,
    **options: Any,
) -> Ingested:
    """Copy images to OME-Zarr 0.5. Images and shards that are up to date are skipped.

    Parameters
    ----------
    inputs : str, Path or iterable of them
        Files, directories or manifests.
    out : str or Path
        The output directory, which gets one <image>.ome.zarr per image.
    client : distributed.Client, optional
        A Dask client to compute on.
    progress : callable, optional
        Called with the fraction that has been copied.
    **options
        `mpp`, `workers`, `cluster`, `scheduler` or `tile_timeout_s`, as for `run`.

    Returns
    -------
    Ingested
        Its `images` are the paths of the complete copies, and its `failures` are the errors.
    """
    run_options, out = RunOptions(client=client, **options), Path(out).absolute()
    listings = list_inputs(as_paths(inputs), out)
    if RunDirectory(out).state.is_dir():
        raise CellflowError(f"{out} is a run directory; choose another --out")
    directory = RunDirectory.create(out / _STATE_DIRECTORY)
    with lock_directory(directory), log_to_directory(directory):
        commit.recover_directory(directory)
        input_roots = InputRoots.load(directory)
        named_files = name_files(listings, input_roots)
        directory.write_json(directory.description_path, {"inputs": input_roots.to_dict()})
        copier = Copier(directory, run_options, progress)
        copies: dict[Path, ImageCopy] = {}
        for file in named_files:
            for copy in _plan_copies(file, out, copier):
                if copies.setdefault(copy.target, copy) is not copy:
                    message = f"another image is copied to {copy.target}"
                    copier.record_failure(copy.record.image, message)
        pending = [copy for copy in copies.values() if not copy.is_up_to_date()]
        copier.run_copies((c, copier.copy_pixels(c)) for c in pending if _check_target(c, copier))
    failures = dict(sorted(copier.failures.items()))
    copied = [copy.record for copy in pending if copy.record.image not in failures]
    return Ingested(
        {c.record.image: c.target for c in copies.values() if c.record.image not in failures},
        [record.image for record in copied],
        failures,
        {record.image: record.note for record in copied if record.note},
    )


def _plan_copies(file: NamedFile, out: Path, copier: Copier) -> Iterator[ImageCopy]:
    """Yield one copy per scene. The header of a file whose copy is up to date is not read."""
    try:
        signature = compute_input_signature(file.path)
    except OSError as error:
        copier.record_failure(file.name, to_task_error(error).message)
        return
    options = copier.options.get_input_options()
    mpp_override = options._replace(default_mpp=None).resolve_mpp(file.mpp, None)
    file_record = ImageRecord(file.name, file.name, file.path, signature, mpp=mpp_override)
    target = get_copy_path(out, file.name)
    copy = ImageCopy(file_record, target, copier.directory, copy_source_levels=True)
    if copy.is_up_to_date():
        yield copy
        return
    scenes = probe_file(file.path)
    if isinstance(scenes, TaskError):
        copier.record_failure(file.name, scenes.message)
        return
    for info in scenes:
        name = f"{file.name}#{info.scene}" if info.scene else file.name
        record = replace(file_record, image=name, scene=info.scene, scene_count=len(scenes))
        record.height, record.width, record.note = info.height, info.width, info.note
        record.file_mpp, record.mpp = info.mpp, options.resolve_mpp(file.mpp, info.mpp)
        yield replace(copy, record=record, target=get_copy_path(out, name))


def _check_target(copy: ImageCopy, copier: Copier) -> bool:
    """Only the same source file may replace a copy, since the copy may be the only one left."""
    if pixels.read_provenance(copy.target).get("file") in (None, copy.provenance["file"]):
        return True
    copier.record_failure(
        copy.record.image,
        f"{copy.target} is a copy of another file of this name; delete it, or choose another --out",
    )
    return False
