"""Write docs/api.md from the NumPy-style docstrings of the public API.

Run it after changing a public signature or docstring: python tools/generate_api_reference.py
"""

import inspect
import re
from annotationlib import Format
from collections.abc import Iterator
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any

from cellflow.store.results import Run

OUTPUT_PATH = Path(__file__).parents[1] / "docs" / "api.md"
HEADER = """# API reference

`python tools/generate_api_reference.py` generates this page from the docstrings."""
OMITTED_SECTIONS = {"Examples"}
# The docstrings of these names are for cellflow's own developers.
OMITTED_MEMBERS = {
    "Crops": {"resolve_defaults", "get_boxes", "crop_pixels", "crop_masks"},
    "Run": {"finished", "open_label_array"},
}


def iter_public_objects(module_name: str) -> Iterator[tuple[str, Any]]:
    """Yield the public functions and classes of a module, in alphabetical order."""
    module = import_module(module_name)
    names = ["Offer"] if module_name == "cellflow.hooks" else sorted(module.__all__, key=str.lower)
    for name in names:
        value = getattr(module, name)
        if inspect.isfunction(value) or inspect.isclass(value):
            yield name, value
    if module_name == "cellflow":
        yield "Run", Run


def format_signature(name: str, function: Any) -> str:
    """Return `name` and its parameters, without annotations, `self` or `cls`."""
    signature = inspect.signature(function, annotation_format=Format.STRING)
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in signature.parameters.values()
        if parameter.name not in ("self", "cls")
    ]
    return f"{name}{inspect.Signature(parameters)}"


def format_text(text: str) -> str:
    """Convert a paragraph to one line of Markdown, in which paths under docs/ are links."""
    parts = " ".join(text.replace("``", "`").split()).split("`")
    for index in range(0, len(parts), 2):  # the parts with odd indices are code spans
        escaped = re.sub(r"[<*]", r"\\\g<0>", parts[index])
        parts[index] = re.sub(r"docs/([\w-]+)\.md", r"[\1](\1.md)", escaped)
    return "`".join(parts)


def format_entry(section: str, entry: str) -> str:
    """Convert one "name : type" line and its indented description to a list item."""
    heading, _, description = entry.partition("\n")
    name, _, type_name = heading.partition(" : ")
    if section in ("Parameters", "Attributes"):
        label = f"`{name}`" + (f" ({format_text(type_name)})" if type_name else "")
    else:
        label = f"{section} `{heading}`"
    return f"- {label}: {format_text(description)}" if description.strip() else f"- {label}"


def split_docstring(docstring: str) -> tuple[list[str], list[str]]:
    """Return the introductory paragraphs, and a list item for each entry of the sections."""
    introduction, *sections = re.split(r"^(\w+)\n-{3,}\n", docstring, flags=re.M)
    items = [
        format_entry(section, entry)
        for section, body in zip(sections[::2], sections[1::2], strict=True)
        if section not in OMITTED_SECTIONS
        for entry in re.split(r"\n(?=\S)", body.strip())
    ]
    return [format_text(text) for text in introduction.strip().split("\n\n")], items


def format_members(cls: type) -> Iterator[str]:
    """Yield a list item for each documented public method or property that `cls` defines."""
    for name, member in vars(cls).items():
        if name.startswith("_") or name in OMITTED_MEMBERS.get(cls.__name__, ()):
            continue
        if isinstance(member, classmethod | staticmethod):
            member = member.__func__
        if inspect.isfunction(member):
            label = format_signature(name, member)
        elif isinstance(member, property | cached_property):
            label = name
        else:
            continue
        if member.__doc__:
            paragraphs, items = split_docstring(inspect.cleandoc(member.__doc__))
            yield f"- `.{label}`: {' '.join(paragraphs)}"
            yield from (f"  {item}" for item in items)


def render_page() -> str:
    """Return the Markdown text of the API reference."""
    blocks = [HEADER]
    for module_name in ("cellflow", "cellflow.stages", "cellflow.testing", "cellflow.hooks"):
        blocks.append(f"## {module_name}")
        for name, value in iter_public_objects(module_name):
            if module_name != "cellflow" and name == "CellflowError":
                continue
            paragraphs, items = split_docstring(inspect.cleandoc(value.__doc__))
            blocks.append(f"### {name}")
            if inspect.isclass(value):
                if value.__base__.__module__.startswith("cellflow."):
                    base_name = value.__base__.__name__
                    paragraphs.append(f"Subclass of [{base_name}](#{base_name.lower()}).")
                items += format_members(value)
            else:
                blocks.append(f"`{format_signature(name, value)}`")
            blocks += [*paragraphs, "\n".join(items)]
    return "\n\n".join(filter(None, blocks)) + "\n"


if __name__ == "__main__":
    OUTPUT_PATH.write_text(render_page(), encoding="utf-8")
