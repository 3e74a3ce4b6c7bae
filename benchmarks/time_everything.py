"""Time every command, function, preset and stage at three sizes, against its peer library.

The last table ranks the gaps: cases that are slower than their peer, or scale superlinearly.
"""

import argparse
import importlib
import re
import tempfile
import warnings
from pathlib import Path

import cv2
from commands import compile_bytecode, print_table
from everything.inputs import Inputs
from everything.timing import SIZE_NAMES, Timing, time_case
from threadpoolctl import threadpool_limits

GROUPS = (
    *("commands", "functions", "presets", "models", "readers", "calibration", "segmenters"),
    *("extractors", "classifiers", "aggregators", "exports", "viewer"),
)
# Cache misses on large inputs cost up to this factor, even for a linear method.
MAX_LINEAR_GROWTH = 1.5


def format_row(timing: Timing) -> list[str]:
    case = timing.case
    return [
        case.name,
        " / ".join(f"{size:,g}" for size in timing.sizes) + f" {case.unit}",
        " / ".join(f"{seconds:.3g}" for seconds in timing.cellflow_seconds),
        f"{timing.growth:.2f}" if timing.growth else "",
        case.peer,
        " / ".join(f"{speed:.2f}" if speed else "-" for speed in timing.speedups) * bool(case.peer),
    ]


def find_gaps(timing: Timing) -> list[tuple[float, str, str]]:
    case = timing.case
    gaps = [
        (1 / speed, case.name, f"{case.peer}'s time, on {size:,g} {case.unit}")
        for speed, size in zip(timing.speedups, timing.sizes, strict=True)
        if speed and speed < 1
    ]
    if (timing.growth or 0) > MAX_LINEAR_GROWTH:
        gaps.append(
            (timing.growth, case.name, "the per-item cost at the usual size, on the large input")
        )
    return gaps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shared", nargs="?", default="../shared", help="holds data/ and tools/")
    parser.add_argument("--groups", default=",".join(GROUPS), help="default: %(default)s")
    parser.add_argument("--match", default="", help="only cases whose name has this regex")
    parser.add_argument("--sizes", nargs="+", choices=SIZE_NAMES, default=SIZE_NAMES)
    parser.add_argument("--work", type=Path, help="keeps the slides and their runs, for next time")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    cv2.setNumThreads(1)
    compile_bytecode()
    timings = []
    with tempfile.TemporaryDirectory() as scratch:
        work = (options.work or Path(scratch)).resolve()
        work.mkdir(parents=True, exist_ok=True)
        inputs = Inputs(Path(options.shared).resolve(), Path(scratch), work)
        for group in options.groups.split(","):
            module = importlib.import_module(f"everything.{group}")
            print_table(
                [group.title(), "Sizes", "CPU s", "Growth", "Peer", "Speed over it"], [], end=""
            )
            for case in module.list_cases(inputs):
                if re.search(options.match, case.name):
                    with threadpool_limits(1):
                        timings.append(time_case(case, options.sizes))
                    print(f"| {' | '.join(format_row(timings[-1]))} |", flush=True)
            print()
    ranked = sorted((gap for timing in timings for gap in find_gaps(timing)), reverse=True)
    print_table(["Gap", "Takes"], [[name, f"{times:.2f} x {what}"] for times, name, what in ranked])


if __name__ == "__main__":
    main()
