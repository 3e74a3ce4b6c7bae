"""Segmentation scores through the command line, as the scorer in tools/ defines them."""

import itertools
import tempfile
from pathlib import Path

from commands import parse_shared_directory, print_table, run_cellflow, run_python

SEGMENTERS = ("net", "net --set net.look=quick", "watershed")
SETS = [
    ("monuseg/test", "histology", "--mpp", 0.25),
    ("monuseg/test", "histology"),
    ("consep/test", "histology", "--mpp", 0.25),
    ("dsb2018/fluorescence/test", "fluorescence"),
]


def main(shared: Path) -> None:
    rows = []
    for (name, pipeline, *options), segmenter in itertools.product(SETS, SEGMENTERS):
        if "quick" in segmenter and not options:
            continue
        data = shared / "data" / name
        with tempfile.TemporaryDirectory() as out:
            run_cellflow(
                "run",
                data / "images",
                "--out",
                out,
                "--pipeline",
                pipeline,
                "--segmenter",
                *segmenter.split(),
                *options,
            )
            run_cellflow("export", out, "--format", "masks", "--to", f"{out}/masks")
            scores = run_python(shared / "tools/score.py", data / "masks", f"{out}/masks").split()[
                1::2
            ]
        rows.append([name, segmenter, "given" if options else "unknown", *scores])
    print_table(["Set", "Segmenter", "Pixel size", "F1", "PQ"], rows)


if __name__ == "__main__":
    main(parse_shared_directory(__doc__))
