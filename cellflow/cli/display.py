"""Format a run's status as text, and show it as a progress bar."""

import signal
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import click

type Status = dict[str, Any]

EXIT_SOME_FAILED = 1
COMPILING = "starting (a first run compiles)"
_MAX_FAILURE_LINES = 10
_MIN_LOG_INTERVAL_S, _MAX_LOG_INTERVAL_S = 5, 30


def escape_control_characters(text: str) -> str:
    """Escape the characters in a file name that a terminal would interpret."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def format_duration(seconds: float) -> str:
    minutes, remainder = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{remainder:02}"


def format_size(byte_count: float) -> str:
    return f"{byte_count / 1e3:,.1f} kB" if byte_count < 1e5 else f"{byte_count / 1e6:,.1f} MB"


def format_counts(status: Status) -> str:
    images = status["images"]
    labels = {
        "failed": "failed",
        "waiting": "still being written",
        "absent": "not found in the inputs",
    }
    others = (f"{images[key]:,} {label}" for key, label in labels.items() if images[key])
    done = f"{images['done']:,} of {images['total']:,} images done"
    return ", ".join([done, *others, f"{status['cells']:,} cells"])


def _format_activity(status: Status) -> str:
    if status.get("seconds_left") is not None:
        rate = f"{status['megapixels_per_second']:.1f} Mpx/s"
        return f"{rate}, {format_duration(status['seconds_left'])} left"
    if status.get("phase") == "processing":
        reason = f": {status['wait_reason']}" if status.get("wait_reason") else ""
        if not status["workers"]:
            return f"waiting for workers{reason}"
        return "processing" if status["fraction"] else COMPILING
    return str(status.get("phase", ""))


def format_failures_by_cause(errors: dict[str, str]) -> list[str]:
    """Return a line per image or, if there are many, per error, so that a rare one is visible."""
    if len(errors) <= _MAX_FAILURE_LINES:
        return [escape_control_characters(f"{image}: {error}") for image, error in errors.items()]
    images_by_error = defaultdict(list)
    for image, error in errors.items():
        images_by_error[error].append(image)
    return [
        escape_control_characters(f"{first}{f' and {len(rest):,} more' * bool(rest)}: {error}")
        for error, (first, *rest) in images_by_error.items()
    ]


def exit_if_failed(errors: dict[str, str]) -> None:
    """Print the failed images of a command that writes no images.csv, and exit with status 1."""
    if errors:
        click.echo("\n  ".join(["Failed:", *format_failures_by_cause(errors)]), err=True)
        raise click.exceptions.Exit(EXIT_SOME_FAILED)


def format_failures(status: Status, *, brief: bool = True) -> list[str]:
    errors = {failure["image"]: failure["error"] for failure in status["failures"]}
    if brief:
        first_errors = list(dict.fromkeys(errors.values()))[:_MAX_FAILURE_LINES]
        errors = {image: error for image, error in errors.items() if error in first_errors}
        lines = format_failures_by_cause(errors)
    else:
        lines = [escape_control_characters(f"{image}: {error}") for image, error in errors.items()]
    if (omitted_count := status["images"]["failed"] - len(errors)) > 0:
        lines.append(f"and {omitted_count:,} more, in images.csv")
    return [f"  {line}" for line in lines]


def format_notes(status: Status) -> list[str]:
    """Return the sentences that explain the counts of a run that has ended."""
    images, notes = status["images"], list(status.get("notes", ()))
    if (new := status.get("new")) is not None and new < images["done"]:
        notes.append(f"The latest run processed {new:,} of them, and kept the results of the rest.")
    if images["waiting"]:
        notes.append("The next run processes the files that were still being written.")
    if images["absent"]:
        notes.append("Images that were not found keep their cells until `cellflow prune`.")
    if flag_counts := status.get("qc_flags"):
        notes.append("Images with QC flags (all are in the qc_flags column of images.csv):")
        for flag, count in flag_counts.items():
            names = status.get("qc_examples", {}).get(flag, [])
            others = [f"{count - len(names):,} more"] * (count > len(names))
            notes.append(escape_control_characters(f"  {flag}: {', '.join(names + others)}"))
    if defaults := status.get("changed_defaults"):
        notes.append(
            f"This release's defaults differ from the stored configuration: {', '.join(defaults)}. "
            "To use them, add --reset-config to the full command."
        )
    return list(map(escape_control_characters, notes))


def format_status(status: Status, *, brief: bool = False) -> str:
    state = status["state"]
    lines = [f"state    {state}{_format_state_detail(status)}"]
    if status["images"]["total"] or state not in ("queued", "running"):
        tiles = "{computed:,} computed and {reused:,} reused of {total:,}".format(**status["tiles"])
        lines += [f"images   {format_counts(status)}", f"tiles    {tiles}"]
    if state == "running":
        lines += [f"progress {status['fraction']:.0%} done, {_format_activity(status)}"]
        lines += [f"workers  {status['workers']}"]
    elif state in ("interrupted", "cancelled"):
        lines.append("The same command resumes the run.")
    elif state != "queued":
        lines.append(f"ended    {time.ctime(status['heartbeat'])}")
        lines += [] if status.get("error") else format_notes(status)
    if status["failures"]:
        lines += ["failed", *format_failures(status, brief=brief)]
    return "\n".join(lines)


def _format_state_detail(status: Status) -> str:
    if status.get("slow"):
        return f" (the driver has been silent for {time.time() - status['heartbeat']:.0f} s)"
    if status.get("error"):
        return f": {status['error']}"
    if status["state"] == "queued" and status.get("wait_reason"):
        return f" ({status['wait_reason']})"
    return " for some images; the rest are complete" * (status["state"] == "failed")


@contextmanager
def show_progress(initial_text: str = "listing images") -> Iterator[Callable[[Status], None]]:
    """Yield a status callback that draws a bar on a terminal, and else logs occasional lines.

    In this context SIGTERM raises KeyboardInterrupt, as Ctrl-C does.
    """
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with (_draw_bar if sys.stderr.isatty() else _log_lines)(initial_text) as update:
            yield lambda status: update(status["fraction"], _format_progress(status))
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def _format_progress(status: Status) -> str:
    counts = format_counts(status) if status["images"]["total"] else ""
    return "; ".join(filter(None, [_format_activity(status), counts]))


@contextmanager
def _draw_bar(initial_text: str) -> Iterator[Callable[[float, str], None]]:
    from rich import console, progress

    columns = progress.SpinnerColumn(), progress.BarColumn(10), progress.TaskProgressColumn()
    texts = progress.TimeElapsedColumn(), progress.TextColumn("{task.description}")
    terminal = console.Console(stderr=True)
    with progress.Progress(*columns, *texts, console=terminal, transient=True) as bar:
        task = bar.add_task(initial_text, total=1.0)
        # A full bar would stop its spinner and its clock, though a report or a model may follow.
        yield lambda done, text: bar.update(task, completed=min(done, 0.999), description=text)


@contextmanager
def _log_lines(initial_text: str) -> Iterator[Callable[[float, str], None]]:
    latest_line, stop = initial_text, threading.Event()

    def update_line(fraction: float, text: str) -> None:
        nonlocal latest_line
        latest_line = f"{fraction:4.0%} {text}"

    def write_periodically() -> None:
        interval_s = _MIN_LOG_INTERVAL_S
        while not stop.wait(interval_s):
            click.echo(latest_line, err=True)
            interval_s = min(2 * interval_s, _MAX_LOG_INTERVAL_S)

    thread = threading.Thread(target=write_periodically, daemon=True)
    thread.start()
    try:
        yield update_line
    finally:
        stop.set()
        thread.join()
