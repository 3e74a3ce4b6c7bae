"""The validated parameters of the API's requests."""

from typing import Annotated, Literal, get_args

from pydantic import BaseModel, BeforeValidator, Field, FiniteFloat, Json, StringConstraints

MAX_SELECTED_CELLS = 20_000
ClassifierName = Literal["elm", "weighted-elm", "logistic", "mlp"]
CLASSIFIERS = get_args(ClassifierName)
LIST_PARAMETERS = ("channel", "region")

type Colour = Annotated[str, StringConstraints(pattern="^[0-9a-fA-F]{6}$")]
type Coordinate = Annotated[float, Field(ge=-1e8, le=1e8)]
type Index = Annotated[int, Field(ge=0, le=10**8)]
type Point = tuple[Coordinate, Coordinate]


def _split_channels(items: list[str]) -> list[list[str]]:
    return [item.split(":") for item in items if item]


class Query(BaseModel):
    preview: str | None = None


class ImageQuery(Query):
    image: str


class ListingQuery(Query):
    search: str = ""
    sort: str = ""
    page: Index = 0


class GalleryQuery(Query):
    order: str = ""
    image: str | None = None
    page: Index = 0


class LegendQuery(ImageQuery):
    column: str


class WindowQuery(ImageQuery):
    top: Index
    left: Index
    bottom: Index
    right: Index


class TileQuery(ImageQuery):
    """A tile whose pixels are 2 ** -`zoom` full-resolution pixels wide."""

    zoom: Annotated[int, Field(ge=-16, le=4)]
    column: Annotated[int, Field(ge=0, le=10**5)]
    row: Annotated[int, Field(ge=0, le=10**5)]


class PixelQuery(TileQuery):
    zoom: Annotated[int, Field(ge=-16, le=0)]
    channel: Annotated[
        list[tuple[Index, Colour, FiniteFloat, FiniteFloat]] | None,
        BeforeValidator(_split_channels),
    ] = None


class Palette(BaseModel):
    """The colours of the visible labels, and those that a text column's values cycle through."""

    labels: list[tuple[str | None, Colour]]
    categories: list[Colour] = []


class OverlayQuery(TileQuery):
    palette: Json[Palette]
    colour: str | None = None
    region: list[str] = []


class SelectionQuery(ImageQuery):
    """A click at `point`, the cell at `centre`, or the `visible` cells in `polygon`."""

    point: Point | None = None
    tolerance: Annotated[float, Field(ge=0, le=1e6)] = 0
    centre: Point | None = None
    polygon: Annotated[list[Point], Field(min_length=3, max_length=20_000)] | None = None
    visible: list[str | None] | None = None


class CellLabel(BaseModel):
    image: str
    x: Coordinate
    y: Coordinate
    label: str | None


class LabelEdit(BaseModel):
    cells: Annotated[list[CellLabel], Field(min_length=1, max_length=MAX_SELECTED_CELLS)]


class UndoEdit(BaseModel):
    id: str


class ClassEdit(BaseModel):
    add: Annotated[str, StringConstraints(max_length=100)] | None = None
    remove: str | None = None


class RetrainQuery(BaseModel):
    classifier: ClassifierName = "elm"
