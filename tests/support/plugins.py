"""Install plugins into a directory on PYTHONPATH, in the layout that pip uses."""

import shutil
import subprocess
import sys
import tomllib

from cellflow.plugins.scaffold import create_plugin
from support.runs import build_environment


def register_distribution(site, package, modules):
    info = site / f"{package.replace('-', '_')}-0.1.0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 0.1.0\n")
    points = [f"{name} = {module}" for name, module in modules.items()]
    (info / "entry_points.txt").write_text("\n".join(["[cellflow]", *points]))


def install_plugin(directory, site):
    """Copy the project in `directory` into `site`, and return the installed package's directory."""
    project = tomllib.loads((directory / "pyproject.toml").read_text())["project"]
    register_distribution(site, project["name"], project["entry-points"]["cellflow"])
    module = project["name"].replace("-", "_")
    return shutil.copytree(directory / module, site / module)


def install_scaffold(name, site, kind="extractor"):
    return install_plugin(create_plugin(name, kind=kind, parent=site.parent / "sources"), site)


def install_hook_plugin(package, site, offers, preamble=""):
    """Install a single-module plugin whose hook returns `offers`, and return its source file."""
    module = package.replace("-", "_")
    register_distribution(site, package, {module: module})
    source = f"{preamble}\nfrom cellflow.hooks import Offer, hookimpl\n@hookimpl\n"
    (site / f"{module}.py").write_text(f"{source}def cellflow_stages():\n    return [{offers}]\n")
    return site / f"{module}.py"


def run_python(site, *arguments, **variables):
    process = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=build_environment(PYTHONPATH=site, **variables),
        cwd=site.parent,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout
