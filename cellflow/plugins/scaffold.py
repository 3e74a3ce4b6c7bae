"""Generate a new plugin package from the files in templates/."""

import keyword
import re
from importlib.metadata import distributions
from pathlib import Path
from string import Template

from cellflow.errors import CellflowError
from cellflow.hooks import CONTRACT_VERSION, Kind
from cellflow.plugins import registry

_TEMPLATE_DIRECTORY = Path(__file__).parent / "templates"
_NAME_PATTERN = re.compile(r"[a-z][a-z0-9]*([-_][a-z0-9]+)*", re.ASCII | re.IGNORECASE)
_MAX_NAME_LENGTH = 60
# Keys of pipeline files and of --set.
_RESERVED_NAMES = {
    *("base", "cellflow", "classifier", "features", "pipeline", "segmenter", "working_mpp"),
    "aggregators",
}
# Identifiers that the extractor template uses, and that its function must not shadow.
_TEMPLATE_IDENTIFIERS = {"np", "per_cell", "float", "int"}
# For the generated README.
_EXAMPLE_COMMANDS: dict[Kind, str] = {
    "reader": "run images/ --out results",
    "segmenter": "run images/ --out results --segmenter $name",
    "extractor": "run images/ --out results --features shape,$name",
    "exporter": "export results --format $name --to cells.jsonl",
    "classifier": "train labelled/ --out $name.model --classifier $name",
    "aggregator": "run images/ --out results --default-mpp 0.5 --aggregators $name",
}


def create_plugin(name: str, *, kind: Kind = "extractor", parent: Path = Path()) -> Path:
    """Write an installable package with one working stage and its test; return its directory."""
    directory, substitutions = parent / name, _build_substitutions(name, kind)
    if directory.exists():
        raise CellflowError(f"{directory} exists already; choose another name, or remove it")
    templates = {
        "pyproject.toml": "pyproject.toml",
        "README.md": "README.md",
        f"{substitutions['module']}/__init__.py": f"{kind}.py",
        f"{substitutions['module']}/cellflow.toml": "cellflow.toml",
        f"tests/test_{substitutions['snake']}.py": "test.py",
    }
    for path, template_name in templates.items():
        template = Template((_TEMPLATE_DIRECTORY / f"{template_name}.in").read_text("utf-8"))
        (directory / path).parent.mkdir(parents=True, exist_ok=True)
        (directory / path).write_text(template.substitute(substitutions), "utf-8")
    return directory


def _build_substitutions(name: str, kind: Kind) -> dict[str, str]:
    if not _NAME_PATTERN.fullmatch(name) or len(name) > _MAX_NAME_LENGTH:
        raise CellflowError(
            f"'{name}' is not a valid stage name; start with a letter and use at most "
            f"{_MAX_NAME_LENGTH} letters, digits and single hyphens, as in ring-texture"
        )
    name = name.lower()
    snake = name.replace("-", "_").removeprefix("cellflow_")
    package = f"cellflow-{snake.replace('_', '-')}"
    _check_name_is_available(name, package)
    attribute = snake if kind == "extractor" else snake.title().replace("_", "") + kind.title()
    if (
        not attribute.isidentifier()
        or keyword.iskeyword(attribute)
        or attribute in _TEMPLATE_IDENTIFIERS
    ):
        attribute = f"stage_{attribute}"
    return {
        "name": name,
        "snake": snake,
        "package": package,
        "module": f"cellflow_{snake}",
        "attribute": attribute,
        "kind": kind,
        "contract": str(CONTRACT_VERSION),
        "extra_keys": 'suffixes = [".npy"]\n' if kind == "reader" else "",
        "example_command": Template(_EXAMPLE_COMMANDS[kind]).substitute(name=name),
    }


def _check_name_is_available(name: str, package: str) -> None:
    if name in _RESERVED_NAMES:
        raise CellflowError(f"'{name}' is a reserved name; choose another")
    if existing := registry.find_entries(None, name):
        raise CellflowError(f"{existing[0]} has that name; choose another")
    if any(distributions(name=package)):
        raise CellflowError(f"the new package would replace {package}; choose another name")
