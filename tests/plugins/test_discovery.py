"""Plugin discovery: lazy imports, the hook cache, and isolation of broken plugins."""

import os
import sys

import numpy as np
import pytest
from click.testing import CliRunner
from support.images import draw_nuclei, write_archive
from support.plugins import install_hook_plugin, install_scaffold, register_distribution
from support.runs import read_lines, run_cli

import cellflow
from cellflow import CellflowError
from cellflow.cli.plugins import plugins_group
from cellflow.pipeline.selection import choose_pipeline
from cellflow.plugins import registry

SHAPE = "cellflow.features.shape:Shape"
LOG_IMPORT = "import os; print(__name__, file=open(os.environ['IMPORTS'], 'a'))\n"


def replace_text(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


@pytest.mark.slow
def test_run_imports_no_unused_plugin(tmp_path, site):
    for index in range(20):
        kind = ["extractor", "reader", "segmenter", "classifier"][index % 4]
        (install_scaffold(f"new{index}", site, kind) / "__init__.py").write_text(LOG_IMPORT)
        install_hook_plugin(
            f"old{index}", site, f"Offer('extractor', 'old{index}', '{SHAPE}')", LOG_IMPORT
        )
    imports, images = (
        tmp_path / "imports",
        write_archive(tmp_path / "in", crop_count=1, slide_count=0),
    )
    variables = {"PYTHONPATH": site, "IMPORTS": imports}
    run_cli("--help", **variables)
    assert not imports.exists()
    assert "old19" in run_cli("plugins", **variables)
    run_cli("run", images, "--out", tmp_path / "out", "--segmenter", "watershed", **variables)
    assert sorted(read_lines(imports)) == sorted(f"old{index}" for index in range(20))


def test_hook_cache_is_invalidated(site, restart):
    source = install_hook_plugin("old", site, f"Offer('reader', 'a', '{SHAPE}', suffixes=('.a',))")

    def calls_hook():
        restart()
        assert [e.offer.suffixes for e in registry.list_entries("reader") if e.package == "old"]
        return "old" in sys.modules

    assert (calls_hook(), calls_hook()) == (True, False)
    replace_text(source, ".a'", ".b'")
    assert (calls_hook(), calls_hook()) == (True, False)
    assert registry.find_stage("reader", "a").offer.suffixes == (".b",)
    register_distribution(site, "some-library", {})
    assert (calls_hook(), calls_hook()) == (True, False)
    next(site.rglob("*.json")).write_text("{")
    assert (calls_hook(), calls_hook()) == (True, False)


def test_unknown_name_refreshes_hook_cache(site, restart, monkeypatch):
    install_hook_plugin(
        "old", site, f"Offer('extractor', os.environ['OFFERED'], '{SHAPE}')", "import os"
    )
    for name in "first", "second":
        monkeypatch.setenv("OFFERED", name)
        restart()
        assert registry.find_stage("extractor", name).package == "old"


def test_hook_works_without_writable_cache(site, restart):
    install_hook_plugin("old", site, f"Offer('extractor', 'mine', '{SHAPE}')")
    (site / "__pycache__").touch()
    restart()
    assert registry.find_stage("extractor", "mine").package == "old"


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("__init__.py", "import numpy", "import a_missing_library", "a_missing_library"),
        ("__init__.py", "import numpy", "raise SystemExit(3); import numpy", "SystemExit"),
        ("cellflow.toml", "contract = 1", "contract = 2", "written for plugin contract 2"),
        ("cellflow.toml", "contract = 1", "", "contract = 1"),
        ("cellflow.toml", "[extractor", "[extracter", "use reader, segmenter"),
        ("cellflow.toml", "target =", "traget =", "needs a target"),
        ("cellflow.toml", "target =", "target", "TOMLDecodeError"),
        ("cellflow.toml", "mine:mine", "mine:np.ptp", "@per_cell"),
    ],
)
def test_broken_plugin_is_reported_and_isolated(site, restart, file, old, new, message):
    replace_text(install_scaffold("mine", site) / file, old, new)
    restart()
    assert len(cellflow.find_cells(draw_nuclei(90, 90), mpp=0.5, segmenter="watershed")) == 4
    with pytest.raises(CellflowError, match=rf"cellflow-mine.*{message}"):
        cellflow.measure(np.eye(3), np.ones((3, 3), int), ["mine"])


def test_name_conflict_names_both_packages(site, restart):
    install_scaffold("mine", site)
    offers = f"Offer('extractor', 'mine', '{SHAPE}'), Offer('reader', 'tiff', '{SHAPE}')"
    install_hook_plugin("other", site, f"{offers}, Offer('pipeline', 'blood', 'other:blood.toml')")
    restart()
    both = "(cellflow-{0} and other|other and cellflow-{0}) both offer the {1}".format
    with pytest.raises(CellflowError, match=both("mine", "extractor 'mine'")):
        choose_pipeline("texture", features=["mine"])
    with pytest.raises(CellflowError, match=both("imaging", "reader 'tiff'")):
        registry.find_entries("reader", "tiff")[0].load()
    with pytest.raises(CellflowError, match=both("imaging", "pipeline 'blood'")):
        choose_pipeline("blood")
    assert "both offer the extractor 'mine'" in CliRunner().invoke(plugins_group).stderr
    assert choose_pipeline("texture").name == "texture"


def test_plugin_offers_pipeline(tmp_path, site, restart):
    package = install_scaffold("mine", site)
    with (package / "cellflow.toml").open("a") as offers:
        offers.write("[pipeline.ours]\ntarget = 'cellflow_mine:our.toml'")
    (package / "our.toml").write_text("base = 'texture'\nfeatures = ['mine']\n[mine]\ntrim = 9")
    (tmp_path / "own.toml").write_text("base = 'ours'\n[mine]\nchannel = 'red'")
    restart()
    assert choose_pipeline("Ours").name == "ours"
    stage = choose_pipeline(tmp_path / "own.toml").extractors[0].stage
    assert (stage.regions, stage.trim, stage.channel) == (("image",), 9, "red")
    with pytest.raises(CellflowError, match=r"nor one of .*ours"):
        choose_pipeline("theirs")
    replace_text(package / "our.toml", "texture", "ours")
    with pytest.raises(CellflowError, match="its own base"):
        choose_pipeline("ours")


@pytest.mark.slow
def test_version_increment_recomputes_stage_and_downstream(tmp_path, site):
    calls = tmp_path / "calls"
    log_call = f"print(__name__, file=open({os.fspath(calls)!r}, 'a'))"
    sources = {}
    for name, kind, line, indent in [
        ("cut", "segmenter", "nuclear = (", 8),
        ("one", "extractor", "low, high =", 4),
        ("two", "extractor", "low, high =", 4),
    ]:
        sources[name] = install_scaffold(name, site, kind) / "__init__.py"
        replace_text(sources[name], line, f"{log_call}\n{' ' * indent}{line}")
    images = write_archive(tmp_path / "in", crop_count=2, slide_count=0)

    def count_calls():
        calls.write_text("")
        options = "--segmenter", "cut", "--features", "one,two", "--workers", 1
        run_cli("run", images, "--out", tmp_path / "out", *options, PYTHONPATH=site)
        return [read_lines(calls).count(f"cellflow_{name}") for name in sources]

    first = count_calls()
    cells = len(cellflow.open_run(tmp_path / "out").cells)
    assert cells and first == [2, cells, cells]
    replace_text(sources["one"], "version=1", "version=20")
    assert count_calls() == [0, cells, 0]
    replace_text(sources["cut"], "version = 1", "version = 20")
    assert count_calls() == first
