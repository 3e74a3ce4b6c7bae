"""`cellflow.run`: check a command, run its driver, and report how it ended."""

import functools
import os
import subprocess
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from cellflow.errors import CellflowError
from cellflow.pipeline.config import Pipeline
from cellflow.pipeline.history import PipelineOptions
from cellflow.pipeline.model import Model
from cellflow.pipeline.parameters import Settings
from cellflow.pipeline.selection import StageNames
from cellflow.processing.inspection import choose_preset
from cellflow.readers.discovery import Listing
from cellflow.report.flagging import FlaggedClasses
from cellflow.runner.configuration import RunConfiguration
from cellflow.runner.driver import Driver
from cellflow.runner.failures import logger
from cellflow.runner.options import RunOptions
from cellflow.runner.planning.inputs import list_inputs
from cellflow.store.lock import DirectoryInUseError, lock_directory
from cellflow.store.logs import log_to_directory
from cellflow.store.results import Run
from cellflow.store.run_directory import RunDirectory
from cellflow.store.status import create_status, read_previous_counts, write_final_status

type Inputs = str | Path | Iterable[str | Path]


class PreparedRun(NamedTuple):
    listings: dict[str, Listing]
    configuration: RunConfiguration
    options: RunOptions


def as_paths(inputs: Inputs) -> list[str | Path]:
    return [inputs] if isinstance(inputs, str | Path) else list(inputs)


def prepare_run(
    inputs: Inputs,
    out: str | Path,
    *,
    pipeline: str | Path | Pipeline | None = None,
    model: str | Path | Model | None = None,
    segmenter: str | None = None,
    features: StageNames | None = None,
    aggregators: StageNames | None = None,
    settings: Settings = (),
    regions: str | Path | None = None,
    reset_config: bool = False,
    **keywords: Any,
) -> PreparedRun:
    """Resolve the options and list the inputs. Writes nothing."""
    options = RunOptions(**keywords)
    # Listing can take minutes, so it follows the other checks unless they need it.
    get_listings = functools.cache(lambda: list_inputs(as_paths(inputs), Path(out)))
    configuration = RunConfiguration.resolve(
        RunDirectory.open_if_exists(out),
        PipelineOptions(pipeline, model, segmenter, features, settings, aggregators),
        options.get_input_options(regions),
        get_default_pipeline=lambda: choose_preset(
            [file.path for listing in get_listings().values() for file in listing.files], segmenter
        ),
        reset=reset_config,
    )
    FlaggedClasses.from_pipeline(configuration.pipeline, options.flag)
    if regions is not None and not Path(regions).is_dir():
        from cellflow.readers.regions import RegionFiles

        RegionFiles.find(regions, ())
    return PreparedRun(get_listings(), configuration, options)


def run(
    inputs: Inputs,
    out: str | Path,
    pipeline: str | Path | Pipeline | None = None,
    client: Any = None,
    *,
    keep_pixels: bool = False,
    **keywords: Any,
) -> Run:
    """Segment, measure and classify images into a run directory.

    Work that the directory already holds is not repeated, and no stored result is deleted.

    Parameters
    ----------
    inputs : str, Path or iterable of them
        Image files, directories or manifests.
    out : str or Path
        The run directory.
    pipeline : str, Path or Pipeline, optional
        A preset, a plugin's pipeline or a TOML file. If neither this nor `model` is given, the run
        continues with the directory's stored configuration, and a new directory gets `histology`
        or `fluorescence`, whichever fits its images.
    client : distributed.Client, optional
        A Dask client to compute on.
    keep_pixels : bool
        Copy the images beside their labels, as OME-Zarr.
    **keywords
        The other options of `cellflow run`, such as `model`, `regions`, `mpp`, `features` and
        `workers`, with ``settings={"STAGE.KEY": value}`` for `--set` and `tile_timeout_s` for
        `--tile-timeout`. There is no keyword for `--dry-run`.

    Returns
    -------
    Run
        The results. An image that failed is marked in its `images`.

    Raises
    ------
    CellflowError
        If the run could not start, or stopped early.
    """
    driver, on_finish = None, keywords.get("on_finish")
    try:
        listings, configuration, options = prepare_run(
            inputs, out, pipeline=pipeline, client=client, **keywords
        )
        driver = Driver(
            RunDirectory.create(out),
            configuration.pipeline,
            options,
            FlaggedClasses.from_pipeline(configuration.pipeline, options.flag),
            configuration=configuration,
            keep_pixels=keep_pixels,
        )
        driver.run(listings)
    except (CellflowError, OSError) as error:
        if driver is None or driver.progress.state == "running":
            request_id = keywords.get("submitted_as", {}).get("request")
            report_failed_start(out, error, on_finish, request_id)
        raise
    finally:
        if on_finish and driver and driver.progress.state not in ("running", "interrupted"):
            summary = driver.progress.extra.get("summary")
            _call_on_finish(on_finish, driver.directory, driver.progress.state, summary)
    return Run(out)


def report_failed_start(
    out: str | Path, error: Exception, on_finish: str | None, request_id: str | None = None
) -> None:
    """Set an existing directory's status to "failed", and call `on_finish`.

    Otherwise a scheduled run that cannot start would leave the previous run's "done" in place.
    """
    if isinstance(error, DirectoryInUseError):
        return
    directory = RunDirectory(Path(out).absolute())
    with suppress(CellflowError, OSError), lock_directory(RunDirectory.open(out), request_id):
        times = dict.fromkeys(["started", "heartbeat"], time.time())
        status = create_status("failed") | read_previous_counts(directory) | times
        write_final_status(directory, status | {"error": str(error)})
        with log_to_directory(directory):
            logger.info("the run could not start: %s", error)
    if on_finish:
        _call_on_finish(on_finish, directory, "failed", None)


def _call_on_finish(command: str, directory: RunDirectory, state: str, summary: str | None) -> None:
    """Values go in the environment, so that the shell never interprets a file name."""
    variables = {
        "CELLFLOW_OUT": str(directory.root),
        "CELLFLOW_STATE": state,
        "CELLFLOW_SUMMARY": str(directory.root / summary) if summary else "",
    }
    if exit_code := subprocess.call(command, shell=True, env=os.environ | variables):
        message = f"the --on-finish command ended with status {exit_code}"
        logger.warning(message)
        with suppress(OSError), log_to_directory(directory):
            logger.info(message)
