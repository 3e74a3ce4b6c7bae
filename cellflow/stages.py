"""The plugin contract: the base class of each stage kind, and the types that stages exchange.

A plugin imports these names from here, and registers its stages in `cellflow.toml` or through
`cellflow.hooks`. A classifier has no base class here: it is a scikit-learn estimator with
`predict_proba`.
"""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, ClassVar, Protocol, Self, runtime_checkable

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, create_model

from cellflow.arrays.appearance import RGB, Appearance, Modality
from cellflow.arrays.cell_table import Background, CellSchema, CellTable, RegionCells
from cellflow.arrays.crops import Crops
from cellflow.arrays.jit import kernel
from cellflow.arrays.masks import CELL, CYTOPLASM, NUCLEUS, Cells, Masks
from cellflow.arrays.patch import Patch
from cellflow.errors import CellflowError, ImageError
from cellflow.plugins import registry
from cellflow.plugins.schemas import register_migrations, stored_as

__all__ = [
    "CELL",
    "CYTOPLASM",
    "NUCLEUS",
    "RGB",
    "Aggregation",
    "Aggregator",
    "AggregatorOutputs",
    "Appearance",
    "Background",
    "CellSchema",
    "CellTable",
    "CellflowError",
    "Cells",
    "Column",
    "Crops",
    "Destination",
    "Exporter",
    "Extractor",
    "ImageError",
    "ImageInfo",
    "Masks",
    "Modality",
    "Patch",
    "PixelStage",
    "Reader",
    "RegionCells",
    "RunResults",
    "Segmenter",
    "Source",
    "Stage",
    "Survey",
    "TrainableSegmenter",
    "kernel",
    "make_extractor",
    "make_segmenter",
    "per_cell",
    "register_migrations",
    "stored_as",
]

type Survey = Mapping[str, Any]
"""Statistics of one whole image, as JSON values. See `PixelStage.survey`."""


class Stage(BaseModel):
    """Base class of all stages except classifiers.

    The pydantic fields are the stage's parameters, and the string under a field is its
    description. Instances are immutable; keep loaded state in private attributes.

    Attributes
    ----------
    version : int
        Increment it whenever the results change, so that stored results are recomputed.
    locations : tuple of str
        Parameters that only locate the files that `pins` identifies, such as a model's path.
        They are left out of the fingerprint, so moving the files recomputes nothing.
    added : mapping
        Parameters introduced without incrementing `version`, each with the value that reproduces
        the earlier results. A stored configuration that lacks the parameter gets that value.
    previous_versions : mapping
        For an earlier `version`, the parameter values that reproduce its results. Models and run
        directories of that version then remain valid.
    removed : mapping
        Parameters deleted without incrementing `version`, each with the value that the stage now
        always uses. A stored configuration that has the parameter still loads, and results that
        were computed with that value are reused.
    """

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
        defer_build=True,
    )

    version: ClassVar[int] = 1
    locations: ClassVar[tuple[str, ...]] = ()
    added: ClassVar[Mapping[str, Any]] = {}
    previous_versions: ClassVar[Mapping[int, Mapping[str, Any]]] = {}
    removed: ClassVar[Mapping[str, Any]] = {}

    def fetch(self) -> None:
        """Download the files that `setup` needs.

        The driver calls this once before it starts workers, which may have no network access.
        """

    def pins(self) -> Mapping[str, Any]:
        """Identify the files that `fetch` downloaded.

        Returns
        -------
        mapping
            Parameter values, such as a revision or a digest, for runs and models to record.
        """
        return {}

    def setup(self) -> None:
        """Load models and other slow state into private attributes, once in each worker."""


class PixelStage(Stage):
    """A stage that runs on tiles, and whose results must not depend on the tiling."""

    def survey(self, samples: Sequence[Patch]) -> Survey:
        """Compute the per-image statistics, such as thresholds, that every tile receives.

        Parameters
        ----------
        samples : sequence of Patch
            A small image as one patch, or patches sampled from the tissue of a large image. They
            do not depend on the tile size.

        Returns
        -------
        Survey
            JSON values.
        """
        return {}

    def halo_px(self, mpp: float | None, survey: Survey) -> int:
        """Return the context that the stage needs, in working pixels.

        Parameters
        ----------
        mpp : float or None
            The working pixel size in micrometres, or None if it is unknown.
        survey : Survey
            The result of `survey` for this image.

        Returns
        -------
        int
            The margin around a tile for a segmenter, or around a cell for an extractor.
        """
        return 0


class Segmenter(PixelStage):
    """Base class of stages that detect and outline cells.

    Attributes
    ----------
    whole_image : bool
        True if the method needs the whole image in one patch. Such an image is never tiled.
    """

    whole_image: ClassVar[bool] = False

    @property
    def modality(self) -> Modality | None:
        """The modality that the method needs: "brightfield", "fluorescence", or None for either.

        An image that clearly has the other one fails, with a message that names the right preset.
        """
        return None

    def regions(self) -> tuple[str, ...]:
        """Return the names of each cell's masks. The first one contains the cell's anchor."""
        return (NUCLEUS,)

    def companions(self, image: Path) -> Mapping[str, Path]:
        """Locate further input files of an image, such as its masks.

        Parameters
        ----------
        image : Path
            The image file.

        Returns
        -------
        mapping of str to Path
            The files, under the keys that they get in `Patch.companions`. A change to one of them
            invalidates the image's results.
        """
        return {}

    @abstractmethod
    def segment(self, patch: Patch, survey: Survey) -> Cells:
        """Segment one patch.

        Parameters
        ----------
        patch : Patch
            A tile with its halo, or a whole image.
        survey : Survey
            The result of `survey` for this image.

        Returns
        -------
        Cells
            Every cell in the patch, including those that its border cuts, in patch coordinates.
        """


@runtime_checkable
class TrainableSegmenter(Protocol):
    """A segmenter that `cellflow train` can fit to masks. Defining `fit` is enough."""

    def fit(self, examples: Iterable[tuple[Patch, np.ndarray]]) -> Self:
        """Fit the segmenter to labelled images.

        Parameters
        ----------
        examples : iterable of (Patch, ndarray)
            Each image with a mask of its shape: 0 is background, 1 cytoplasm, 2 nucleus and 255
            unlabelled. The masks may be sparse scribbles.

        Returns
        -------
        Segmenter
            A copy whose parameters hold the fitted state, which the model file stores as JSON.

        Raises
        ------
        ValueError
            If the examples are unusable. The user sees the message.
        """


@dataclass(frozen=True)
class Column:
    """The declaration of one column of the cell table.

    Attributes
    ----------
    name : str
        The column name, without a unit.
    description : str
        One line for users.
    dimension : int
        1 for a length and 2 for an area. The extractor returns such values in patch pixels;
        cellflow converts them and appends the unit to the name.
    image_mean : str or None
        The name under which images.csv gets the column's mean over each image's cells.
    """

    name: str
    description: str
    dimension: int = 0
    image_mean: str | None = None

    def with_prefix(self, prefix: str, subject: str) -> Column:
        """Return a copy with `prefix` before its names and `subject` before its description."""
        image_mean = self.image_mean and f"{prefix}_{self.image_mean}"
        name, description = f"{prefix}_{self.name}", f"{subject}: {self.description}"
        return Column(name, description, self.dimension, image_mean)


class Extractor(PixelStage):
    """Base class of stages that measure cells.

    Attributes
    ----------
    fixed_regions : bool
        True if the method needs exactly the default of `regions`, so that a pipeline must not
        replace it with the segmenter's regions.
    usual_classifier : str or None
        The classifier to train when `--features` adds this extractor to a preset and the user
        names no classifier.
    """

    fixed_regions: ClassVar[bool] = False
    usual_classifier: ClassVar[str | None] = None

    regions: tuple[str, ...] = (NUCLEUS,)
    """The regions to measure. In a pipeline the default is every region of the segmenter."""

    def bind_segmenter(self, segmenter: Segmenter) -> Self:
        """Return the extractor to use after `segmenter`, which is this one by default.

        An extractor that shares work with the segmenter returns a copy that refers to it in a
        private attribute. Its fingerprint already covers the segmenter's parameters.
        """
        return self

    @abstractmethod
    def columns(self) -> list[Column]:
        """Return the output columns, which may depend on the parameters but not on the image."""

    @abstractmethod
    def measure(self, patch: Patch, cells: Cells, survey: Survey) -> np.ndarray:
        """Measure the cells of one patch.

        Parameters
        ----------
        patch : Patch
            Pixels that cover each cell and its halo.
        cells : Cells
            The cells, in patch coordinates.
        survey : Survey
            The result of `survey` for this image.

        Returns
        -------
        ndarray of shape (len(cells), len(columns()))
            The values, with NaN where one is undefined.
        """


def make_extractor(name: str, **parameters: Any) -> Extractor:
    """Instantiate an installed extractor, for a stage that builds on its measurements.

    Parameters
    ----------
    name : str
        The name that `cellflow plugins` lists.
    **parameters
        The extractor's parameters.

    Raises
    ------
    CellflowError
        If no installed package, or more than one, offers an extractor of this name.
    """
    return registry.find_stage("extractor", name).load()(**parameters)


def make_segmenter(name: str, **parameters: Any) -> Segmenter:
    """Instantiate an installed segmenter. The arguments are as for `make_extractor`."""
    return registry.find_stage("segmenter", name).load()(**parameters)


class _FunctionExtractor(Extractor):
    """Base class of the extractors that `per_cell` creates."""

    function: ClassVar[Callable[..., Any]]
    region_columns: ClassVar[tuple[Column, ...]]

    channel: str = "grey"
    """The plane to measure: a channel's name or index, grey, nuclear, a stain, or all."""

    def columns(self) -> list[Column]:
        return [
            column.with_prefix(name, name)
            for name in self.regions
            for column in self.region_columns
        ]

    def measure(self, patch: Patch, cells: Cells, survey: Survey) -> np.ndarray:
        image = patch.pixels if self.channel == "all" else patch.channel(self.channel)
        options = {key: value for key, value in self if key not in _FunctionExtractor.model_fields}
        function, column_count = type(self).function, len(self.region_columns)
        values = np.full((len(cells), len(self.regions), column_count), np.nan, np.float32)
        for region_index, region in enumerate(self.regions):
            for row, (window, mask) in enumerate(cells.region(region)):
                if mask.any():
                    result = function(image[window].astype(float), mask.copy(), **options)
                    if result is None or np.size(result) != column_count:
                        raise ValueError(
                            f"{function.__name__} must return a number for each column "
                            f"({column_count}), got {result!r}"
                        )
                    values[row, region_index] = result
        return values.reshape(len(cells), len(self.regions) * column_count)


def per_cell(
    *columns: Column, version: int = 1, channel: str = "grey"
) -> Callable[[Callable[..., Any]], type[Extractor]]:
    """Turn `function(pixels, mask, **parameters)` into an extractor class.

    The function is called for each non-empty region of each cell, and returns one number per
    column. `pixels` is a float copy of the region's bounding box, in the image's own units, and
    `mask` is boolean. Its other arguments become the stage's parameters.

    Parameters
    ----------
    *columns : Column
        The columns of one region. The region's name is prefixed to each.
    version : int
        See `Stage`.
    channel : str
        The default plane to measure. With "all", `pixels` has the axes (y, x, channel).

    Returns
    -------
    callable
        A decorator. The class that it returns keeps the plain function as `.function`.

    Examples
    --------
    >>> @per_cell(Column("peak", "Maximum intensity"))
    ... def peak(pixels, mask):
    ...     return pixels[mask].max()
    >>> [column.name for column in peak().columns()]
    ['nucleus_peak']
    """
    if not columns or not all(isinstance(column, Column) for column in columns):
        raise TypeError('declare the columns, as in @per_cell(Column("name", "Description"))')

    def create_extractor(function: Callable[..., Any]) -> type[Extractor]:
        fields: dict[str, Any] = {}
        for option in list(inspect.signature(function, eval_str=True).parameters.values())[2:]:
            if option.name in dir(_FunctionExtractor) or option.name in ("channel", "regions"):
                raise TypeError(f"an extractor already has '{option.name}'; rename that argument")
            annotation = Any if option.annotation is option.empty else option.annotation
            default = ... if option.default is option.empty else option.default
            fields[option.name] = annotation, default
        channel_description = _FunctionExtractor.model_fields["channel"].description
        stage = create_model(
            function.__name__,
            __base__=_FunctionExtractor,
            __module__=function.__module__,
            __doc__=function.__doc__,
            channel=(str, Field(channel, description=channel_description)),
            **fields,
        )
        stage.function, stage.region_columns, stage.version = function, columns, version
        return stage

    return create_extractor


@dataclass(frozen=True)
class AggregatorOutputs:
    """The declaration of an aggregator's results. Each column's name includes its unit.

    Attributes
    ----------
    cells : sequence of Column
        Columns of the cell table.
    image : sequence of Column
        Columns of images.csv.
    regions : sequence of Column
        Columns of regions.csv.
    categories : mapping of str to tuple of str
        The labels of each categorical column. All other columns are numeric.
    """

    cells: Sequence[Column] = ()
    image: Sequence[Column] = ()
    regions: Sequence[Column] = ()
    categories: Mapping[str, tuple[str, ...]] = field(default_factory=dict)


@dataclass(frozen=True)
class Aggregation:
    """An aggregator's results for one image, under the names that it declared.

    Attributes
    ----------
    cells : mapping of str to ndarray
        A number for each cell, with NaN where it is undefined. For a categorical column, an index
        into its labels, or -1.
    image : mapping of str to float, str or None
        The image's numbers, and a label for each categorical column. An omitted value is null.
    regions : mapping of str to mapping
        Such values for each of `CellTable.regions`, by the region's name.
    outlines : mapping of str to shapely.Geometry
        Named areas for the report and the GeoJSON export, in full-resolution pixels, with the
        origin at the image's top left corner.
    """

    cells: Mapping[str, np.ndarray] = field(default_factory=dict)
    image: Mapping[str, Any] = field(default_factory=dict)
    regions: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    outlines: Mapping[str, Any] = field(default_factory=dict)


class Aggregator(Stage):
    """Base class of stages that run once per image, on its whole cell table.

    Attributes
    ----------
    needs_mpp : bool
        True if an image without a pixel size must be rejected before it is processed.
    assigns_classes : bool
        True if it can produce the `class` column, and so must run before other aggregators.
    """

    needs_mpp: ClassVar[bool] = False
    assigns_classes: ClassVar[bool] = False

    @abstractmethod
    def outputs(self, schema: CellSchema) -> AggregatorOutputs:
        """Declare the results for a table with this schema, before any image is processed.

        Raises
        ------
        CellflowError
            If the table lacks something that the aggregator needs, such as classes.
        """

    @abstractmethod
    def aggregate(self, cells: CellTable) -> Aggregation:
        """Compute the results of one image, which may have no cells."""


@dataclass(frozen=True, slots=True)
class ImageInfo:
    """The metadata of one two-dimensional image, read from the file's header.

    Attributes
    ----------
    height, width : int
        The size at full resolution, in pixels.
    channels : tuple of str
        The channel names, which are `RGB` for a colour image.
    dtype : str
        The NumPy name of the pixel type.
    mpp : float or None
        The pixel size in micrometres, or None if the file does not state it.
    scene : str
        The image's name within a file that holds several; otherwise empty.
    downsamples : tuple of float
        The downsampling factor of each pyramid level, starting with 1.
    tiled : bool
        True if a window can be read without decoding the whole image.
    note : str
        A message for the user on how the plane was derived, such as by a projection.
    bit_depth : int or None
        The number of significant bits that the file declares, such as 12 in a uint16 image. None
        if it declares none, or all bits of `dtype`. Files can declare it wrongly.
    """

    height: int
    width: int
    channels: tuple[str, ...]
    dtype: str
    mpp: float | None = None
    scene: str = ""
    downsamples: tuple[float, ...] = (1.0,)
    tiled: bool = False
    note: str = ""
    bit_depth: int | None = None


class Source(ABC):
    """An open image, whose origin is its first stored pixel.

    Attributes
    ----------
    info : ImageInfo
        The same metadata that `Reader.scenes` returned.
    """

    info: ImageInfo

    @abstractmethod
    def read(self, top: int, left: int, height: int, width: int, level: int = 0) -> np.ndarray:
        """Read a window.

        Parameters
        ----------
        top, left, height, width : int
            The window, in pixels of `level`.
        level : int
            An index into `info.downsamples`.

        Returns
        -------
        ndarray of shape (y, x, channel)
            The pixels, clipped to the image's bottom and right edges.
        """

    def bands(self, height: int) -> Iterator[np.ndarray]:
        """Yield the full-resolution image from top to bottom, `height` rows at a time."""
        for top in range(0, self.info.height, height):
            yield self.read(top, 0, height, self.info.width)

    def close(self) -> None:  # noqa: B027
        """Release the file."""


class Reader(Stage):
    """Base class of stages that open image files. A damaged file must raise `ImageError`.

    Attributes
    ----------
    needs_local_file : bool
        True if the reader needs a path in the file system, so that an object in S3 is downloaded
        first. Set it to False if the reader only uses the path's own methods, such as `open`.
    """

    needs_local_file: ClassVar[bool] = True

    @abstractmethod
    def scenes(self, path: Path) -> list[ImageInfo]:
        """List the images in a file, without its label, macro and thumbnail images."""

    @abstractmethod
    def open(self, path: Path, scene: str = "") -> Source:
        """Open the image whose `ImageInfo.scene` equals `scene`."""


class RunResults(Protocol):
    """The results that an exporter receives: the object that `cellflow.open_run` returns."""

    @property
    def cells(self) -> Any:
        """The whole cell table, as a pandas DataFrame."""

    @property
    def images(self) -> Any:
        """The table of images.csv, as a pandas DataFrame."""

    def list_table_files(self) -> list[Path]:
        """Return the Parquet files of the cell table, for reading it in bounded memory."""

    def labels(self, image: str, layer: str | None = None) -> Any:
        """Return an image's "nuclei" or "cells" labels, as a (y, x) Dask array of `cell_id`."""


class Destination(Protocol):
    """Where an exporter writes. Each method raises `CellflowError` if a user's file is in the way.

    Attributes
    ----------
    path : Path
        The value of `--to`.
    """

    path: Path

    def get_file(self, default_name: str) -> Path:
        """Return the path of a single output: `path`, or `default_name` in that directory."""

    def get_image_files(self, suffix: str) -> dict[str, Path]:
        """Return a path below `path` for each finished image: its name followed by `suffix`."""

    def open(self, path: Path) -> AbstractContextManager[BinaryIO]:
        """Open `path` for writing. The file appears only if the `with` block succeeds."""


class Exporter(Stage):
    """Writes a run's results in one format, for `cellflow export --format NAME`.

    If it has a parameter `measurements`, that receives the list given to `--measurements`.
    """

    @abstractmethod
    def export(self, run: RunResults, destination: Destination) -> Path:
        """Write every file through `destination.open`, and return the file or directory."""

    def is_own_output(self, path: Path) -> bool:
        """Return whether the existing `path` is an unedited export, which may be replaced.

        Unless this is overridden, cellflow lists the exported files in a hidden index beside them,
        and replaces only those whose size and modification time are unchanged.
        """
        return False


BASE_CLASSES: dict[str, type[Stage]] = {
    "reader": Reader,
    "segmenter": Segmenter,
    "extractor": Extractor,
    "aggregator": Aggregator,
    "exporter": Exporter,
}
"""The class that a stage must subclass, for each `hooks.Kind` except "classifier"."""
