"""Labels from the corrections that are saved in a run directory."""

from pathlib import Path

from cellflow.errors import CellflowError
from cellflow.store import commit
from cellflow.store.corrections import NOT_A_CELL, CorrectionLog
from cellflow.store.run_directory import RunDirectory
from cellflow.training.datasets.labels import Label, LabelledImage, LabelledImages


def is_run_directory(path: Path) -> bool:
    return RunDirectory(path).state.is_dir()


def read_run_labels(path: Path) -> LabelledImages:
    """Return the corrected cells. A cell that only the model classified is no label."""
    directory = RunDirectory.open(path)
    log = CorrectionLog(directory)
    images: dict[str, LabelledImage] = {}
    for record in (r for item in commit.load_partitions(directory) for r in item.finished):
        labels = [
            Label(item.class_name, point=(item.x, item.y), scene=record.scene, priority=index)
            for index, item in enumerate(log.list_corrections(record))
            if item.class_name not in ("", NOT_A_CELL)
        ]
        if labels:
            values = {name.lower(): value for name, value in record.covariates.items()}
            image = LabelledImage(record.source, record.path, record.mpp, [], values)
            images.setdefault(record.source, image).labels += labels
    if not images:
        raise CellflowError(f"{path} has no corrected cells; label some with `cellflow view`")
    return LabelledImages(path, [images[name] for name in sorted(images)])
