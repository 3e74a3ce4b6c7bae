"""Describe a stage's parameters and outputs, for `cellflow plugins NAME`."""

import inspect
import json
from collections.abc import Iterator, Mapping
from typing import Any

from cellflow.pipeline.config import StageConfig
from cellflow.pipeline.measurement import Measurer
from cellflow.pipeline.parameters import build_stage, load_stage
from cellflow.plugins.registry import Entry, configure_classifier

_OPERATORS = {"minimum": ">=", "exclusiveMinimum": ">", "maximum": "<=", "exclusiveMaximum": "<"}


def describe_stage(entry: Entry, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the description as JSON values. Outputs are omitted if a required value is unset."""
    offer, stage_class = entry.offer, load_stage(entry)
    header: dict[str, Any] = {
        "name": offer.name,
        "kind": offer.kind,
        "package": entry.package,
        "version": getattr(stage_class, "version", 1),
        "description": inspect.cleandoc(stage_class.__doc__ or ""),
    }
    if offer.kind == "classifier":
        values = configure_classifier(offer.name, stage_class, settings).get_params(deep=False)
        values = json.loads(json.dumps(values, default=repr))
        return header | {"parameters": [{"name": k, "value": v} for k, v in values.items()]}

    fields = stage_class.model_fields
    if any(field.is_required() and key not in settings for key, field in fields.items()):
        return header | {"parameters": _describe_parameters(stage_class, {})}
    stage = build_stage(offer.name, stage_class, settings)
    parameters = _describe_parameters(stage_class, stage.model_dump(mode="json"))
    return header | {"parameters": parameters} | _describe_outputs(entry, stage)


def _describe_outputs(entry: Entry, stage: Any) -> dict[str, Any]:
    match entry.offer.kind:
        case "reader":
            return {"suffixes": list(entry.offer.suffixes)}
        case "segmenter":
            return {"regions": list(stage.regions())}
        case "extractor":
            columns = Measurer(StageConfig("extractor", entry.offer.name, stage)).columns
            return {"columns": [{"name": c.name, "description": c.description} for c in columns]}
    return {}


def _describe_parameters(stage_class: Any, values: Mapping[str, Any]) -> list[dict[str, Any]]:
    model_schema = stage_class.model_json_schema()
    return [
        {
            "name": key,
            "value": values.get(key, schema.get("default")),
            "required": stage_class.model_fields[key].is_required(),
            "allowed": ", ".join(_list_constraints(schema, model_schema.get("$defs", {}))),
            "description": " ".join(schema.get("description", "").split()),
        }
        for key, schema in model_schema["properties"].items()
    ]


def _list_constraints(schema: Mapping[str, Any], definitions: Mapping[str, Any]) -> Iterator[str]:
    """Yield the choices and bounds of a parameter's JSON schema."""
    for variant in schema.get("anyOf", [schema]):
        if "$ref" in variant:
            name = variant["$ref"].rpartition("/")[2]
            yield from _list_constraints(definitions[name], definitions)
        yield from map(str, variant.get("enum", []))
        yield from (f"{op} {variant[key]:g}" for key, op in _OPERATORS.items() if key in variant)


def format_description(description: Mapping[str, Any]) -> str:
    """Render the result of `describe_stage` for the terminal."""
    parameters = [line for each in description["parameters"] for line in _format_parameter(each)]
    sections = [
        "{name}: {kind}, version {version}, from {package}".format_map(description),
        description["description"],
        "\n  ".join(["Parameters", *(parameters or ["none"])]),
    ]
    for key in "suffixes", "regions":
        if key in description:
            sections.append(f"{key.title()}: {', '.join(description[key])}")
    if columns := description.get("columns"):
        width = max(len(column["name"]) for column in columns)
        rows = [f"{column['name']:{width}}  {column['description']}" for column in columns]
        sections.append("\n  ".join(["Columns", *rows]))
    return "\n\n".join(filter(None, sections))


def _format_parameter(parameter: Mapping[str, Any]) -> Iterator[str]:
    value = f"= {json.dumps(parameter['value'], ensure_ascii=False)}"
    if parameter.get("required") and parameter["value"] is None:
        value = "must be set"
    allowed = parameter.get("allowed")
    yield f"{parameter['name']} {value}" + (f"  ({allowed})" if allowed else "")
    if parameter.get("description"):
        yield f"    {parameter['description']}"
