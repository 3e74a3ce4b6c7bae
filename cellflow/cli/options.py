"""Options that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

type Decorator = Callable[[Any], Any]
PATH = click.Path(path_type=Path)


def combine_decorators(*decorators: Decorator) -> Decorator:
    def decorate(function: Any) -> Any:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


run_directory = click.argument("directory", metavar="DIR", type=PATH)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")

flag = click.option(
    "--flag", metavar="A,B", default="", help="The classes that the report ranks slides by."
)

pipeline_options = combine_decorators(
    click.option("--pipeline", metavar="NAME|FILE", help="A preset or a TOML file."),
    click.option("--segmenter", metavar="NAME", help="Replace the pipeline's segmenter."),
    click.option("--features", metavar="A,B", help="Replace the pipeline's extractors."),
    click.option(
        "--set", "settings", multiple=True, metavar="STAGE.KEY=VALUE", help="Set a parameter."
    ),
)

executor_options = combine_decorators(
    click.option(
        "--workers", type=int, metavar="N", help="Local workers (default: the allotted cores)."
    ),
    click.option(
        "--cluster", type=PATH, metavar="FILE", help="Run workers as batch jobs; a TOML file."
    ),
    click.option(
        "--scheduler", metavar="ADDRESS", help="Use a Dask cluster that is already running."
    ),
)

engine_options = combine_decorators(
    click.option(
        "--mpp", type=float, metavar="UM", help="Micrometres per pixel, in place of the file's."
    ),
    click.option(
        "--default-mpp",
        type=float,
        metavar="UM",
        help="Micrometres per pixel, only for the images whose files give none.",
    ),
    click.option(
        "--tile-size", type=int, metavar="PX", help="Side of a tile; results do not depend on it."
    ),
    click.option(
        "--tile-timeout",
        "tile_timeout_s",
        type=float,
        default=1800.0,
        metavar="S",
        show_default=True,
        help="Fail an image when one tile takes longer.",
    ),
    click.option("--retry-failed", is_flag=True, help="Try unchanged corrupt files again."),
    executor_options,
)
