"""The in-memory form of labelled images, common to all label formats."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple, Self

from cellflow.errors import CellflowError
from cellflow.readers.discovery import InputFile, Listing
from cellflow.readers.pairing import select_scene_file
from cellflow.segment.given.polygons import Rings


class Label(NamedTuple):
    """The class of the cell at `point`, of every cell in `area`, or else of the main cell.

    `point` is (x, y) in the cell table's frame, where the first pixel's centre is (0, 0).
    `scene` selects one image of a multi-scene file. If two labels match one cell, the higher
    `priority` wins.
    """

    name: str
    group: str = ""
    point: tuple[float, float] | None = None
    area: Rings | None = None
    scene: str = ""
    priority: int = 0


@dataclass
class LabelledImage:
    """An image file and its labels.

    `values` has the label table's other columns, keyed by normalized header. `source` is the
    directory or table that lists the image, if several were combined.
    """

    name: str
    path: str
    mpp: float | None = None
    labels: list[Label] = field(default_factory=list)
    values: dict[str, str] = field(default_factory=dict)
    source: Path | None = None

    @property
    def group(self) -> str:
        """The cross-validation group."""
        explicit = next((label.group for label in self.labels if label.group), "")
        return explicit or self.values.get("slide") or self.name

    @property
    def slide(self) -> str:
        """The slide that a diagnosis refers to."""
        return self.values.get("slide") or self.group

    @property
    def has_positions(self) -> bool:
        return any(label.point or label.area for label in self.labels)

    @property
    def main_cell_class(self) -> str:
        """The class of an image that is labelled as a whole, or else an empty string."""
        return self.labels[0].name if self.labels and not self.has_positions else ""

    def select_scene(self, scene: str) -> Self:
        """Keep the labels that name no scene, and those that name `scene` or its series."""
        named = {label.scene: Path(label.scene) for label in self.labels if label.scene}
        scenes = "", str(select_scene_file(named, scene) or "")
        return replace(self, labels=[label for label in self.labels if label.scene in scenes])


@dataclass(frozen=True)
class LabelledImages:
    """The images of the directory or table `source`.

    `unreviewed_files` are GeoJSON files that were skipped because they are unmodified exports.
    `exported_mpp` has the pixel sizes that the exported run was given, by real path.
    """

    source: Path
    images: list[LabelledImage]
    notes: list[str] = field(default_factory=list)
    unreviewed_files: list[Path] = field(default_factory=list)
    exported_mpp: dict[str, float] = field(default_factory=dict)

    def list_class_labels(self) -> list[str]:
        """Return the class name of every label."""
        return [label.name for image in self.images for label in image.labels if label.name]

    def get_diagnoses(self) -> dict[str, str]:
        """Return the diagnosis of each slide that has one."""
        pairs = ((image.slide, image.values.get("diagnosis")) for image in self.images)
        return {slide: diagnosis for slide, diagnosis in pairs if diagnosis}

    def to_listings(self) -> dict[str, Listing]:
        """Return the images as the runner's inputs."""
        files = defaultdict(list)
        for image in self.images:
            files[image.source or self.source].append(InputFile(image.name, image.path, image.mpp))
        return {
            str(source): Listing("directory" if source.is_dir() else "manifest", (), source_files)
            for source, source_files in files.items()
        }


def make_no_classes_error(data: LabelledImages) -> CellflowError:
    if not data.source.is_dir():
        return CellflowError(
            f"{data.source} has no column 'class', or 'diagnosis' for a slide classifier; add or "
            "rename the column"
        )
    tables = sorted(data.source.glob("*.csv"))
    example = f", such as {tables[0]}" if tables else " of image,class or image,x,y,class"
    return CellflowError(
        f"the images in {data.source} have no classes; put them in one directory per class, or "
        f"give a label table{example}"
    )
