"""Each CLI command in its own process, including start-up."""

import functools
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from cellflow import open_run
from everything.inputs import SLIDE_MPX, Inputs
from everything.timing import Case, Task, without_peer

SINGLE_SIZE, FIELD_COUNTS = (1,), (20, 40, 400)
OPENSLIDE = "import sys, openslide; print(dict(openslide.OpenSlide(sys.argv[1]).properties))"
SCIKIT_LEARN = Path(__file__).with_name("with_scikit_learn.py")


def run_python(*arguments: object, directory: Path | None = None, **variables: object) -> None:
    subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=directory,
        env=os.environ | {name: str(value) for name, value in variables.items()},
        check=True,
        capture_output=True,
    )


run_cellflow = functools.partial(run_python, "-m", "cellflow")


def list_cases(inputs: Inputs) -> Iterator[Case]:
    yield from _list_run_cases(inputs)
    yield from _list_result_cases(inputs)
    yield from _list_training_cases(inputs)
    yield from _list_fixed_size_cases(inputs)


def _list_run_cases(inputs: Inputs) -> Iterator[Case]:
    def make_run_tasks(megapixels: float) -> tuple[Task, Task]:
        slide = inputs.get_slide(megapixels)
        return (
            lambda: run_cellflow("run", slide, "--out", inputs.make_unique_path()),
            lambda: run_python(inputs.shared / "tools/fast_stack.py", slide),
        )

    def make_slide_case(*arguments: str) -> Callable[[float], tuple[Task, None]]:
        def make_task(megapixels: float) -> Task:
            slide = inputs.get_slide(megapixels)
            return lambda: run_cellflow(*arguments, slide, "--out", inputs.make_unique_path())

        return without_peer(make_task)

    def make_rerun_task(images: float) -> Task:
        arguments = "run", inputs.copy_images("texture", images), "--out", inputs.make_unique_path()
        run_cellflow(*arguments, "--pipeline", "texture", "--features", "shape")
        return lambda: run_cellflow(*arguments, "--pipeline", "texture", "--features", "shape")

    def make_continuation_task(megapixels: float, *options: object) -> Task:
        slide = inputs.get_slide(megapixels)
        inputs.get_finished_run(megapixels)
        return lambda: run_cellflow(
            "run", slide, "--out", inputs.copy_finished_run(megapixels), *options
        )

    def make_regions_task(megapixels: float) -> Task:
        return make_continuation_task(megapixels, "--regions", inputs.write_regions(megapixels))

    def make_aggregators_task(megapixels: float) -> Task:
        return make_continuation_task(
            megapixels, "--aggregators", "proximity,compartments,hotspots"
        )

    def make_inspect_tasks(megapixels: float) -> tuple[Task, Task]:
        slide = inputs.get_slide(megapixels)
        return lambda: run_cellflow("inspect", slide), lambda: run_python("-c", OPENSLIDE, slide)

    yield Case("`run`", "Mpx", SLIDE_MPX, make_run_tasks, "fast_stack")
    yield Case(
        "`run --model tissue-cells`",
        "Mpx",
        SLIDE_MPX,
        make_slide_case("run", "--model", "tissue-cells"),
    )
    yield Case(
        "`run --regions`, on a finished run", "Mpx", SLIDE_MPX, without_peer(make_regions_task)
    )
    yield Case(
        "`run --aggregators`, on a finished run",
        "Mpx",
        SLIDE_MPX,
        without_peer(make_aggregators_task),
    )
    yield Case("`run --dry-run`", "Mpx", SLIDE_MPX, make_slide_case("run", "--dry-run"))
    yield Case(
        "`run` with nothing new", "images", (10, 1000, 10_000), without_peer(make_rerun_task)
    )
    yield Case("`ingest`", "Mpx", SLIDE_MPX, make_slide_case("ingest"))
    yield Case("`inspect`", "Mpx", SLIDE_MPX, make_inspect_tasks, "OpenSlide")


def _list_result_cases(inputs: Inputs) -> Iterator[Case]:
    def make_task(name: str, megapixels: float) -> Task:
        return functools.partial(run_cellflow, name, inputs.get_finished_run(megapixels))

    def make_export_task(name: str, suffix: str, megapixels: float) -> Task:
        arguments = "export", inputs.get_finished_run(megapixels), "--format", name, "--to"
        return lambda: run_cellflow(*arguments, inputs.make_unique_path(suffix))

    def make_pool_task(images: float) -> Task:
        out = inputs.make_unique_path()
        run_cellflow(
            "run",
            inputs.write_diagnoses(images),
            "--out",
            out,
            "--model",
            "tissue-cells",
            "--mpp",
            0.5,
        )
        return lambda: run_cellflow("pool", out, "--by", "group")

    yield Case("`pool`", "images", FIELD_COUNTS, without_peer(make_pool_task))
    for name, suffix in {"csv": ".csv", "masks": "", "geojson": "", "anndata": ".h5ad"}.items():
        make_tasks = without_peer(functools.partial(make_export_task, name, suffix))
        yield Case(f"`export --format {name}`", "Mpx", SLIDE_MPX, make_tasks)
    for name in ("status", "logs", "report", "prune"):
        yield Case(f"`{name}`", "Mpx", SLIDE_MPX, without_peer(functools.partial(make_task, name)))


def _list_training_cases(inputs: Inputs) -> Iterator[Case]:
    def make_training_task(name: str, *arguments: object) -> Task:
        out = ["--out", inputs.make_unique_path(".model")] if name == "train" else []
        return lambda: run_cellflow(name, *arguments, *out, "--work", inputs.make_unique_path())

    def make_points_task(name: str, images: float) -> Task:
        return make_training_task(name, inputs.write_points(images), "--mpp", 0.25)

    def make_diagnoses_task(name: str, images: float) -> Task:
        return make_training_task(name, inputs.write_diagnoses(images), "--mpp", 0.5)

    def make_table_tasks(name: str, rows: float) -> tuple[Task, Task]:
        table = inputs.write_feature_table(rows)
        return make_training_task(name, table), lambda: run_python(SCIKIT_LEARN, name, table)

    for name in ("train", "evaluate"):
        points, table = (
            functools.partial(make_points_task, name),
            functools.partial(make_table_tasks, name),
        )
        yield Case(f"`{name}` on points", "fields", (5, 14, 140), without_peer(points))
        diagnoses = without_peer(functools.partial(make_diagnoses_task, name))
        yield Case(f"`{name}` on diagnoses", "fields", FIELD_COUNTS, diagnoses)
        yield Case(f"`{name}` on a table", "rows", (300, 10_000, 100_000), table, "scikit-learn")


def _list_fixed_size_cases(inputs: Inputs) -> Iterator[Case]:
    def create_plugin() -> None:
        (directory := inputs.make_unique_path()).mkdir()
        run_cellflow("plugins", "new", "mine", directory=directory)

    def submit_and_cancel() -> None:
        run_cellflow(
            "submit", inputs.get_slide(SLIDE_MPX[-1]), "--out", out := inputs.make_unique_path()
        )
        run_cellflow("cancel", out)
        assert open_run(out).status["state"] == "cancelled"

    def run_with_empty_cache() -> None:
        slide = inputs.get_slide(SLIDE_MPX[0])
        run_cellflow(
            "run",
            slide,
            "--out",
            inputs.make_unique_path(),
            CELLFLOW_CACHE=inputs.make_unique_path(),
        )

    make_tasks = {
        "`--help`": lambda: run_cellflow("--help"),
        "`plugins list`": lambda: run_cellflow("plugins", "list"),
        "`plugins NAME`": lambda: run_cellflow("plugins", "haralick"),
        "`plugins new`": create_plugin,
        "`plugins check`": lambda: run_cellflow("plugins", "check", "haralick"),
        "`submit`, then `cancel`": submit_and_cancel,
        "`demo`": lambda: run_cellflow("demo", "--out", inputs.make_unique_path()),
        "The first `run` after installing": run_with_empty_cache,
    }
    for name, task in make_tasks.items():
        yield Case(name, "call", SINGLE_SIZE, lambda _, task=task: (task, None))
