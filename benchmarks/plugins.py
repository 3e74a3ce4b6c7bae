"""The overhead of twenty installed plugins on commands that use none of them.

Each plugin's top module imports scikit-learn and pandas.

python benchmarks/plugins.py
"""

import os
import sys
import tempfile
from pathlib import Path

from commands import print_table, run_cellflow

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.images import write_archive
from support.plugins import install_hook_plugin, install_scaffold

SLOW_IMPORT = "import pandas, sklearn.ensemble"
REPEATS = 5


def main(directory: Path) -> None:
    sites = {name: directory / name for name in ("none", "cellflow.toml", "hook")}
    for index in range(20):
        (install_scaffold(f"new{index}", sites["cellflow.toml"]) / "__init__.py").write_text(
            SLOW_IMPORT
        )
        install_hook_plugin(
            f"old{index}", sites["hook"], f"Offer('extractor', 'old{index}', 'a:B')", SLOW_IMPORT
        )
    images = write_archive(directory / "images", crop_count=4, slide_count=0)
    helps: dict[str, list[float]] = {name: [] for name in sites}
    runs: dict[str, list[float]] = {name: [] for name in sites}
    run_cellflow("run", images, "--out", directory / "compiled")
    for repeat in range(REPEATS):
        for name, site in sites.items():
            os.environ["PYTHONPATH"] = str(site)
            helps[name].append(run_cellflow("--help").cpu_s)
            runs[name].append(
                run_cellflow("run", images, "--out", directory / f"{name}{repeat}").cpu_s
            )
    rows = [
        [name, *(f"{s:.2f}" for s in (min(helps[name]), runs[name][0], min(runs[name][1:])))]
        for name in sites
    ]
    print_table(["Plugins, in CPU seconds", "`--help`", "First run", "Later runs"], rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
