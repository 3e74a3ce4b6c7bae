"""Spelling variants and mutations of pipeline, cluster, label and outline files."""

import contextlib
import dataclasses
import json
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from cellflow.errors import CellflowError
from cellflow.pipeline.config import Pipeline
from cellflow.pipeline.selection import choose_pipeline
from cellflow.readers.regions import read_regions
from cellflow.runner.execution import read_cluster_file
from cellflow.segment.given.polygons import CellOutlines, read_contour
from cellflow.segment.given.stage import GivenMasks
from cellflow.stages import Patch
from cellflow.training.datasets.loading import load_labelled_data

PIPELINE = """base = "histology"
working_mpp = 0.25
features = ["shape"]
[net]
signal = "stain"
expand_um = 2.5
[shape]
regions = ["nucleus"]
"""
CLUSTER = """system = "slurm"
memory = "16GB"
walltime = "1-12:00:00"
job_extra_directives = ["--qos=long"]
[driver]
memory = "4GB"
"""
KEEL = "@attribute a real\n@attribute b {x, y}\n@outputs b\n@data\n1.5, x\n2, y\n"
CORNERS = [[1, 1], [9, 1], [9, 9], [1, 9]]


def write_text_file(directory, name, text):
    (directory / name).write_text(text, "utf-8")
    return directory / name


def make_feature(corners):
    return {
        "geometry": {"type": "Polygon", "coordinates": [corners]},
        "properties": {"classification": {"name": "a"}},
    }


def use_typographic_quotes(text):
    return re.sub('"(.*?)"', "\u201c\\1\u201d", text)


@pytest.mark.parametrize(
    "change", [use_typographic_quotes, str.upper, lambda text: text.replace("_", "-")]
)
def test_pipeline_file_spelling_variants(tmp_path, change):
    clean = choose_pipeline(write_text_file(tmp_path, "a.toml", PIPELINE)).describe()
    assert (
        choose_pipeline(write_text_file(tmp_path, "a.toml", change(PIPELINE))).describe() == clean
    )


@pytest.mark.parametrize(
    ("line", "key", "value"),
    [
        *(
            (f'walltime = "{text}"', "walltime_s", 36 * 3600)
            for text in ("36:00:00", "1-12", "1-12:00", "36h", "1,5 Days", "1d 11h60min")
        ),
        *((f'memory = "{text}"', "memory", "16GB") for text in ("16 gigs", "16g", "16 Gb")),
        ('memory = "8,5Gi"', "memory", "8.5GiB"),
        ("Max-Jobs = 3", "max_jobs", 3),
        ("queue = \u201cshort\u201d", "queue", "short"),
        (
            'job_script_prologue = "echo \u201ca\u201d"',
            "job_script_prologue",
            ["echo \u201ca\u201d"],
        ),
    ],
)
def test_cluster_file_spelling_variants(tmp_path, line, key, value):
    cluster_file = read_cluster_file(
        write_text_file(tmp_path, "a.toml", f'system = "slurm"\n{line}')
    )
    assert getattr(cluster_file, key) == value


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('walltime = "4:00"', "HH:MM:SS"),
        ("walltime = 240", "with its unit"),
        ('memory = "1,500MB"', "with its unit"),
        ("memory = 16GB", "line 2.*memory = 16GB; .*quotation marks"),
        ('python = "C:\\Users"', "single quotation marks"),
        ("Cores = 1\ncores = 2", "'cores' twice"),
        ('job_extra_directives = ["\u2013qos=a"]', "long dash"),
        ('[driver]\nmemry = "4GB"', "no setting 'driver.memry'; did you mean 'memory'"),
        pytest.param("a = " + "[" * 5000, "not valid TOML", id="deep"),
        pytest.param("#" * 2**20, "limit of 1 MiB", id="long"),
    ],
)
def test_ambiguous_cluster_file_value_is_refused(tmp_path, line, message):
    with pytest.raises(CellflowError, match=message):
        read_cluster_file(write_text_file(tmp_path, "a.toml", f'system = "slurm"\n{line}'))


def test_working_mpp_out_of_range_is_refused():
    with pytest.raises(CellflowError, match="working_mpp"):
        choose_pipeline("histology", settings=["pipeline.working_mpp=1e9"])


def test_label_table_spelling_variants(tmp_path):
    (tmp_path / "a.png").touch()
    rows = [f"C:\\{tmp_path.name}\\a.png;{x};1,5;{name}" for x, name in enumerate(["Odd.", "odd"])]
    text = "\n".join(["Image;X;Y;Class", *rows, "Total;1;3;"])
    (image,) = load_labelled_data(write_text_file(tmp_path, "a.csv", text)).images
    assert image.name == "a.png"
    assert [label[:3] for label in image.labels] == [("odd", "", (x, 1.5)) for x in (0, 1)]


def test_too_many_self_intersections_are_refused(tmp_path):
    corners = np.random.default_rng(0).uniform(0, 1e4, (5000, 2)).tolist()
    with pytest.raises(CellflowError, match="crosses itself over 20,000 times"):
        read_regions(write_text_file(tmp_path, "a.geojson", json.dumps(make_feature(corners))))


def make_patch(data, **changes):
    patch = Patch.of(np.zeros((20, 20), np.uint8))
    return dataclasses.replace(patch, companions={"geojson": data}, **changes)


def test_tile_rasterizes_only_intersecting_cells():
    cells = [make_feature(np.add(CORNERS, (20 * n, 0)).tolist()) for n in range(50)]
    patch = make_patch(json.dumps(cells).encode(), origin=(0, 52), scale=2.0)
    assert [
        s.outline[0][0][0, 0]
        for s in CellOutlines.from_companions(patch.companions).find_intersecting(patch)
    ] == [*(101, 121, 141)]
    assert [mask.sum() for _, mask in GivenMasks().read_masks(patch)[0]] == [8, 16, 8]
    assert not len(GivenMasks().read_masks(make_patch(b"[]"))[0])


@pytest.mark.filterwarnings("ignore:invalid value")
@given(
    st.sampled_from(["u1", "u2", "f4"]).flatmap(
        lambda kind: arrays(
            kind, st.tuples(st.integers(1, 6), st.integers(1, 6), st.integers(1, 4))
        )
    )
)
def test_any_array_is_accepted_as_a_mask(mask):
    patch = dataclasses.replace(Patch.of(np.zeros(mask.shape[:2], "u1")), companions={"mask": mask})
    nuclei, _ = GivenMasks().read_masks(patch)
    assert len(nuclei) <= np.count_nonzero(np.nan_to_num(mask).any(axis=2))


def test_nan_is_background_in_a_mask():
    mask = np.full((20, 20, 1), np.nan, np.float32)
    mask[2:8, 2:8] = 1
    patch = dataclasses.replace(make_patch(b""), companions={"mask": mask})
    assert [inside.sum() for _, inside in GivenMasks().read_masks(patch)[0]] == [36]


def read_outlines(path):
    GivenMasks().read_masks(make_patch(path.read_bytes()))
    read_regions(path)


def restore_pipeline(path):
    with contextlib.suppress(json.JSONDecodeError):
        Pipeline.restore(json.loads(path.read_text("utf-8")))


POINTS = "".join(f'<Vertex X="{x}" Y="{y}"/>' for x, y in CORNERS)
STAGE_CONFIG = {"name": "masks", "version": 1, "parameters": {"kind": "auto"}}
VALID_FILES = {
    "pipeline.toml": (PIPELINE, choose_pipeline),
    "cluster.toml": (CLUSTER, read_cluster_file),
    "keel.dat": (KEEL, load_labelled_data),
    "features.csv": ("a,b,class\n1.5,u,x\n2,v,y\n", load_labelled_data),
    "labels.csv": ("image,x,y,class,mpp\nlabels.csv,1,2,a,0.5\n", load_labelled_data),
    "cells.geojson": (json.dumps({"features": [make_feature(CORNERS)]}), read_outlines),
    "imagescope.xml": (
        f'<Annotations><Annotation><Region Type="0"><Vertices>{POINTS}</Vertices></Region>'
        "</Annotation></Annotations>",
        read_regions,
    ),
    "asap.xml": (
        '<ASAP_Annotations><Annotation Type="Polygon">'
        + POINTS.replace("Vertex", 'Coordinate Order="0"')
        + "</Annotation></ASAP_Annotations>",
        read_regions,
    ),
    "contour.dat": ("1,1\n9,1\n9,9\n", lambda path: read_contour(path.read_bytes())),
    "stored.json": (
        json.dumps({"name": "a", "working_mpp": 1, "segmenter": STAGE_CONFIG, "extractors": []}),
        restore_pipeline,
    ),
}
TOKEN = re.compile(r'("[^"]*"|[\w.@]+|\W)')
INVALID_TOKENS = [
    *("", "0", "-1", "1e999", "9" * 400, "nan", "null", "true", "[]", "{}", "[[]]", "[[1]]"),
    *('""', '"nan"', '"x"', '"2"', '"Point"', '"MultiPolygon"', "\n", "\0", ",", '"', "\u0663"),
]


@pytest.mark.slow
@pytest.mark.parametrize("name", VALID_FILES)
def test_mutated_file_is_read_or_refused(tmp_path, name):
    text, read = VALID_FILES[name]
    read(write_text_file(tmp_path, name, text))
    tokens = TOKEN.findall(text)

    @given(
        st.dictionaries(
            st.integers(0, len(tokens) - 1), st.sampled_from(INVALID_TOKENS), max_size=2
        )
    )
    def check_mutation(changes):
        changed = "".join(changes.get(index, token) for index, token in enumerate(tokens))
        with contextlib.suppress(CellflowError):
            read(write_text_file(tmp_path, name, changed))

    check_mutation()
