"""`cellflow plugins NAME`."""

import json
import re

from click.testing import CliRunner

from cellflow.cli.plugins import plugins_group
from cellflow.cli.stage_description import describe_stage, format_description
from cellflow.plugins import registry


def test_describe_prints_parameters_and_outputs():
    def describe_in_cli(line):
        return CliRunner().invoke(plugins_group, line, catch_exceptions=False).output

    assert re.search(r"nucleus_area_um2 +nucleus: ", describe_in_cli("shape"))
    assert "min_score = 0.6  (> 0, < 1)\n      " in describe_in_cli("describe rgvf")
    description = json.loads(describe_in_cli("intensity --set intensity.channels=eosin --json"))
    assert all(column["name"].startswith("nucleus_eosin") for column in description["columns"])
    assert "hidden = 7" in describe_in_cli("elm --set elm.hidden=7")
    assert ".svs" in describe_in_cli("tiff")


def test_describe_resolves_type_aliases():
    def get_parameters(*line):
        description = json.loads(CliRunner().invoke(plugins_group, [*line, "--json"]).output)
        return {
            each["name"]: (each["value"], each["allowed"]) for each in description["parameters"]
        }

    assert get_parameters("rgvf", "--set", "rgvf.framing=Crop")["framing"] == (
        "crop",
        "auto, crop, field",
    )
    patterns = get_parameters("lbp", "--set", "lbp.radii_px=2")
    assert (patterns["radii_px"][0], patterns["points"]) == ([2], (None, ">= 4, <= 32"))


def test_every_built_in_stage_has_descriptions():
    for entry in registry.list_entries():
        if entry.package == registry.CORE_PACKAGE:
            description = describe_stage(entry, {})
            assert description["description"] and description["description"] in format_description(
                description
            ), entry
            assert all(p.get("description", "not required") for p in description["parameters"]), (
                entry
            )
