"""Small synthetic inputs, under the file and variable names that the manual's examples use.

An example that needs another file gets a function with `@creates` here, and one that needs another
variable gets an entry in `create_variables`.
"""

import json
import re
import shutil
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import tifffile
from manual.pages import ROOT
from skimage.data import immunohistochemistry
from support import blood, hep2, labelled_data
from support.images import draw_nuclei, write_image
from support.pap import Smear
from support.runs import train_model

import cellflow
from cellflow.segment.net.network import WEIGHTS_DIRECTORY

FACTORIES = {}
PAP_NUCLEI_UM = {"normal_intermediate": 8, "severe_dysplastic": 12, "carcinoma_in_situ": 15}


def create_inputs(examples):
    """Create in the working directory each file that `examples` reads before writing it."""
    for name in FACTORIES:
        first = re.search(rf"(--out |--to )?(?<![\w./-]){re.escape(name)}(?![\w.-])", examples)
        if first and not first[1]:
            ensure_input(name)


def ensure_input(name):
    if not Path(name).exists():
        FACTORIES[name](Path(name))
    return Path(name)


def creates(*names):
    def register_factory(factory):
        FACTORIES.update(dict.fromkeys(names, factory))
        return factory

    return register_factory


def create_variables():
    """Return the variables that the Python examples use without defining them."""
    rgb = draw_pap_field(0.5)
    grey, labels = rgb[..., 1], cv2.connectedComponents(np.uint8(rgb[..., 1] < 110))[1]
    images = {"rgb": rgb, "array": rgb, "grey": grey, "image": grey}
    return images | {"labels": labels, "nuclei": labels, "mask": labels == 1}


def draw_pap_field(mpp):
    return Smear(130, 200, mpp).add_cell(60, 50).add_cell(70, 140, nucleus=14).render()


def write_class_directories(directory, generators, count=6):
    """Write `generators[class](seed)` to a directory per class. Return (path, class) rows."""
    return [
        (write_image(directory / name / f"{seed}.png", generate(seed)), name)
        for name, generate in generators.items()
        for seed in range(count)
    ]


# Histology


@creates("slide.svs")
def write_slide(path):
    header = "Aperio Image Library v12\n400x400 (256x256)|MPP = 0.5"
    tifffile.imwrite(
        path, draw_nuclei(400, 400), tile=(256, 256), description=header, metadata=None
    )


@creates("slides")
def write_slides(directory):
    write_image(directory / "smear.tif", draw_pap_field(0.5), mpp=0.5)
    write_slide(directory / "a.svs")


@creates("ki67")
def write_immunostain(directory):
    write_image(directory / "field.png", immunohistochemistry()[:256, :256])


@creates("cohort.csv")
def write_cohort(path):
    labelled_data.write_csv(
        path, "image,patient", [(file, 1) for file in ensure_input("slides").iterdir()]
    )


@creates("annotations")
def write_annotations(directory):
    directory.mkdir()
    region = labelled_data.make_feature(
        "Polygon", [labelled_data.make_circle(150, 150, 140)], "Tumour"
    )
    for image in ensure_input("slides").iterdir():
        collection = {"type": "FeatureCollection", "features": [region]}
        (directory / f"{image.stem}.geojson").write_text(json.dumps(collection))


@creates("points.csv", "other-points.csv")
def write_points(path):
    rows = labelled_data.make_fields(directory := Path(f"{path.stem}-fields"))
    labelled_data.write_csv(
        path, "image,x,y,class", [(directory / row[0], *row[1:]) for row in rows]
    )


@creates("diagnoses.csv")
def write_diagnoses(path):
    labelled_data.make_fields(directory := Path("diagnosed-fields"), 6, lambda index: index % 2 / 4)
    rows = [(directory / f"images/{i}.png", ("benign", "cancer")[i % 2]) for i in range(6)]
    labelled_data.write_csv(path, "image,diagnosis", rows)


@creates("consep")
def write_consep(directory):
    for split in ("train", "test"):
        rows = labelled_data.make_fields(directory / split)
        classes = {"small": ["inflammatory"] * 2, "large": ["epithelial", "spindle"]}
        rows = [(*row[:3], classes[row[3]][i % 2]) for i, row in enumerate(rows)]
        labelled_data.write_csv(directory / split / "points.csv", "image,x,y,class", rows)


creates("nuclei.model", "first.model")(train_model)


@creates("results")
def write_results(directory):
    cellflow.run(ensure_input("slides"), directory, model=ensure_input("nuclei.model"))


@creates("mine.onnx")
def write_tuned_weights(path):
    shutil.copy(WEIGHTS_DIRECTORY / "stain.onnx", path)


# Smears and wells


@creates("herlev")
def write_herlev(directory):
    def draw_crop(nucleus_um, seed):
        return Smear(50, 50, 0.201).add_cell(25, 25, 34 + seed, nucleus_um + seed / 5).render()

    rows = write_class_directories(
        directory, {name: partial(draw_crop, um) for name, um in PAP_NUCLEI_UM.items()}
    )
    rows = [(path.relative_to(directory), name) for path, name in rows]
    labelled_data.write_csv(directory / "labels.csv", "image,class", rows)


@creates("pap.model")
def train_pap_model(path):
    cellflow.train(ensure_input("herlev"), path, pipeline="cervical-cell", mpp=0.201, folds=0)


@creates("fields")
def write_fields(directory):
    write_image(directory / "field.png", draw_pap_field(0.25))


@creates("smears")
def write_leukocytes(directory):
    for seed, kind in enumerate([blood.ROUND, blood.LOBED] * 4):
        smear = blood.Smear((160, 160), seed=seed).add_red_cells().add_leukocyte((80, 80), kind)
        write_image(directory / f"images/{seed}.png", smear.render_rgb())
        write_image(directory / f"masks/{seed}.png", smear.parts)


@creates("labels.csv")
def write_leukocyte_classes(path):
    images = sorted(ensure_input("smears").glob("images/*"))
    labelled_data.write_csv(path, "image,class", zip(images, ["round", "lobed"] * 4, strict=True))


@creates("patterns", "wells")
def write_wells(directory):
    def draw_well(pattern, seed):
        return hep2.draw_well(pattern, seed, cells_per_side=1)[0]

    write_class_directories(
        directory, {name: partial(draw_well, name) for name in hep2.PATTERNS[:2]}
    )


# The plugins' inputs


@creates("labelled", "photos")
def write_leaves(directory):
    def draw_leaf(spots, seed):
        photo = np.full((120, 160, 3), (160, 150, 165), np.uint8)
        cv2.ellipse(photo, (80, 60), (60, 40 + seed), 0, 0, 360, (80, 125, 70), -1)
        for spot in range(spots):
            cv2.circle(photo, (50 + 30 * spot, 55 + seed), 7, (110, 80, 55), -1)
        return cv2.add(photo, np.random.default_rng(seed).integers(0, 6, photo.shape, np.uint8))

    write_class_directories(
        directory, {"healthy": partial(draw_leaf, 0), "late_blight": partial(draw_leaf, 3)}
    )


@creates("labelled.csv", "photos.csv")
def write_leaf_manifest(path):
    rows = [
        (file, file.parent.name, 18, 90) for file in sorted(ensure_input(path.stem).glob("*/*"))
    ]
    labelled_data.write_csv(path, "image,class,degrees,humidity", rows)


@creates("weather.csv")
def write_weather(path):
    rows = [(15 + day % 11, 50 + day, int(day > 30)) for day in range(50)]
    labelled_data.write_csv(path, "degrees,humidity,late_blight", rows)


@creates("table.csv")
def write_feature_table(path):
    rng = np.random.default_rng(0)
    rows = [(*rng.normal(kind, 1, 4), "xyz"[kind]) for kind in [0, 0, 0, 1, 1, 2] * 10]
    labelled_data.write_csv(path, "a,b,c,d,class", rows)


# The repository, and the reader's cluster


@creates("benchmarks")
def link_benchmarks(directory):
    directory.symlink_to(ROOT / directory)


@creates("slurm.toml")
def write_cluster_file(path):
    path.write_text('system = "slurm"\nhost = "127.0.0.1"\ncores = 1\nmax_jobs = 1\n')


@creates("deploy")
def copy_deploy_directory(directory):
    """Copy deploy/, with jobs that fit on the tests' single Slurm node."""
    write_cluster_file(shutil.copytree(ROOT / directory, directory) / "slurm.toml")
