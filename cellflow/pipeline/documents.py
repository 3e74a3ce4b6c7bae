"""Read pipeline documents: presets, the pipelines of plugins, and the user's TOML files."""

import copy
from pathlib import Path
from typing import Any, NamedTuple

from cellflow.errors import CellflowError
from cellflow.plugins import registry
from cellflow.tables.toml_reader import read_toml

PRESETS = Path(__file__).parent / "presets"
DEFAULT_PIPELINE = "histology"

type PinnedPresets = dict[str, dict[str, Any]]


class PipelineDocument(NamedTuple):
    """A pipeline as a TOML file states it: top-level keys, and a table for each stage."""

    name: str
    content: dict[str, Any]


def list_presets() -> list[str]:
    return sorted(path.stem for path in PRESETS.glob("*.toml"))


def read_pipeline(reference: str | Path, pinned: PinnedPresets | None = None) -> PipelineDocument:
    """Read a preset, a plugin's pipeline or a file, merged with its base.

    A named pipeline that is in `pinned` is taken from there. Any other is added to it.
    """
    pinned = {} if pinned is None else pinned
    if find_named_pipeline(name := str(reference).lower()):
        return PipelineDocument(name, _read_named_pipeline(name, pinned, ()))
    if not Path(reference).is_file():
        raise _make_unknown_pipeline_error(f"the pipeline '{reference}' is neither a file nor")
    return PipelineDocument(Path(reference).stem, _read_file(Path(reference), pinned, ()))


def find_named_pipeline(name: str) -> Path | None:
    """Return the file of a preset or of a plugin's pipeline, if there is one of that name."""
    entries = registry.find_entries("pipeline", name)
    if name not in list_presets():
        return entries[0].get_pipeline_path() if entries else None
    if entries:
        packages = [registry.CORE_PACKAGE, entries[0].package]
        raise CellflowError(registry.format_name_conflict(packages, "pipeline", name))
    return PRESETS / f"{name}.toml"


def _make_unknown_pipeline_error(prefix: str) -> CellflowError:
    plugin_names = (entry.offer.name for entry in registry.list_entries("pipeline"))
    names = ", ".join(sorted({*list_presets(), *plugin_names}))
    return CellflowError("\n".join([f"{prefix} one of {names}", *registry.get_load_errors()]))


def _read_named_pipeline(
    name: str, pinned: PinnedPresets, descendants: tuple[Path, ...]
) -> dict[str, Any]:
    if name not in pinned:
        path = find_named_pipeline(name)
        assert path is not None
        if path in descendants:
            raise CellflowError(f"{path} is its own base")
        pinned[name] = _read_file(path, pinned, descendants)
    return copy.deepcopy(pinned[name])


def _read_file(path: Path, pinned: PinnedPresets, descendants: tuple[Path, ...]) -> dict[str, Any]:
    content = read_toml(path)
    if "base" not in content:
        return content
    base_name = str(content.pop("base")).strip()
    if not find_named_pipeline(base_name.lower()):
        raise _make_unknown_pipeline_error(f"{path}: base is '{base_name}', and must be")
    merged = _read_named_pipeline(base_name.lower(), pinned, (*descendants, path))
    if "segmenter" not in content and merged.get("segmenter") not in content:
        for name in content:
            if registry.find_entries("segmenter", name):
                raise CellflowError(
                    f"{path} has a table [{name}], but its base segments with "
                    f"'{merged.get('segmenter')}'; add the line segmenter = \"{name}\" above the "
                    "tables (the file's form of --segmenter)"
                )
    for key, value in content.items():
        is_table = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = merged[key] | value if is_table else value
    return merged
