"""Accuracy and speed of the Pap segmenters and presets, as Markdown tables.

python benchmarks/cytology.py [DATA] [--segmenter net|rgvf] [--only PART]...
"""

import argparse
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import cv2
import cytology_data as sets
import numpy as np
import tifffile
from cellflow_deep.net import smears
from commands import print_table, run_cellflow
from skimage.filters import gaussian
from skimage.segmentation import active_contour

import cellflow
from cellflow.pipeline.selection import choose_pipeline
from cellflow.segment.pap.crop import crop_outlines
from cellflow.segment.pap.polygons import compute_centroids_and_radii, resample_outline
from cellflow.segment.pap.pyramid import Pyramid
from cellflow.segment.pap.refine import refine_cells, refine_nuclei
from cellflow.segment.pap.stage import RGVF
from cellflow.stages import CELL, NUCLEUS, Patch

EDGES = {
    "off": "First contours, no snake",
    "gradient": "Plain GVF snake",
    "radiating": "+ radiating edge map",
    "refined": "+ stack refinement",
}
_MOSAICS_UM = (2400, 5000)


def print_scores(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    text = [[f"{cell:.3f}" if isinstance(cell, float) else cell for cell in row] for row in rows]
    print_table(list(header), text)


def measure_cpu_seconds(
    function: Callable[..., object], *arguments: object, **options: object
) -> float:
    start = time.process_time()
    function(*arguments, **options)
    return time.process_time() - start


def score_crops(
    crops: list[sets.Crop], mpp: float | None, segmenter: str, **parameters: str
) -> np.ndarray:
    settings = {f"{segmenter}.{name}": value for name, value in parameters.items()}
    scores = []
    for crop in crops:
        predicted = cellflow.find_cells(
            crop.pixels, "cervical-cell", mpp, segmenter=segmenter, settings=settings
        )
        scores.append(
            [
                sets.compute_dice(predicted.nuclei > 0, crop.parts == 2),
                sets.compute_dice(predicted.cells > 0, crop.parts > 0),
            ]
        )
    return np.array(scores)


def report_herlev(data: Path, segmenter: str) -> None:
    crops = sets.load_herlev(data)
    kinds, unseen = np.array([c.kind for c in crops]), np.array([c.unseen for c in crops])
    held_out = np.array([crop.is_held_out_from(segmenter) for crop in crops])
    scores = np.hstack([score_crops(crops, mpp, segmenter) for mpp in (sets.HERLEV_MPP, None)])
    subsets = {f"`{kind}`, held out": (kinds == kind) & held_out for kind in np.unique(kinds)}
    subsets |= {"Held out": held_out, "Fitted": ~held_out, "Held out from both": unseen}
    header = ["", "Cells", "Nucleus", "Cell", "Nucleus, no pixel size", "Cell, no pixel size"]
    print_scores(
        header, ([name, rows.sum(), *scores[rows].mean(axis=0)] for name, rows in subsets.items())
    )


def report_ablation(data: Path) -> None:
    crops = [crop for crop in sets.load_herlev(data) if not crop.fitted]
    rows = []
    for edges, name in EDGES.items():
        scores = [
            score_crops(crops, None, "rgvf", method=method, edges=edges, framing="crop")
            for method in ("published", "fitted")
        ]
        rows.append([name, *np.hstack(scores).mean(axis=0)])
    print_scores(["", "Published: nucleus", "cell", "Fitted: nucleus", "cell"], rows)


def report_classes(data: Path, segmenter: str) -> None:
    rows = []
    with tempfile.TemporaryDirectory() as work:
        for name, merge in (("Two", ["normal=normal_*", "abnormal=*"]), ("Seven", [])):
            options = {"merge": merge, "mpp": sets.HERLEV_MPP, "work": work, "segmenter": segmenter}
            results = [
                cellflow.evaluate(
                    data / "herlev/labels.csv", "cervical-cell", seed=seed, **options
                )["classifiers"][0]
                for seed in range(3)
            ]
            accuracy = [result["scores"]["accuracy"] for result in results]
            rates = [
                np.mean([r["two_class"][rate] for r in results]) if merge else ""
                for rate in ("sensitivity", "specificity")
            ]
            rows.append(
                [name, np.mean(accuracy), f"{min(accuracy):.3f} to {max(accuracy):.3f}", *rates]
            )
    print_scores(["Classes", "Accuracy", "Range over 3 seeds", "Sensitivity", "Specificity"], rows)


def count_matches(predicted: np.ndarray, true: np.ndarray) -> int:
    """The number of pairs with IoU above 0.5."""
    shared = np.zeros((predicted.max() + 1, true.max() + 1))
    either = (predicted > 0) | (true > 0)
    np.add.at(shared, (predicted[either], true[either]), 1)
    return int((3 * shared > shared.sum(axis=0) + shared.sum(axis=1)[:, None])[1:, 1:].sum())


def report_nuclei(data: Path, segmenter: str) -> None:
    fields, rows = sets.load_isbi_real(data), []
    for mpp in (None, 0.185, sets.ISBI_MPP):
        labels = [
            (cellflow.find_cells(f.pixels, "cytology", mpp, segmenter=segmenter).nuclei, f.nuclei)
            for f in fields
        ]
        counts = np.array([(count_matches(a, b), a.max(), b.max()) for a, b in labels])
        fitted = np.array([field.fitted for field in fields])
        (hits, predicted, true), (fit_hits, *fit_totals) = (
            counts[~fitted].sum(0),
            counts[fitted].sum(0),
        )
        rows.append(
            [
                str(mpp),
                hits / predicted,
                hits / true,
                2 * hits / (predicted + true),
                2 * fit_hits / sum(fit_totals),
            ]
        )
    print_scores(["Pixel size given", "Precision", "Recall", "F1", "F1, fitted half"], rows)


def score_cells(field: sets.Field, segmenter: str) -> list[float]:
    """For each true cell, its Dice with the found cell that is most like it."""
    stage = choose_pipeline("cytology", segmenter=segmenter).segmenter.stage
    patch = Patch.of(field.pixels)
    masks = stage.segment(patch, stage.survey([patch])).masks[CELL]
    predicted = np.zeros((len(masks), *patch.shape), bool)
    for index, full_mask in enumerate(predicted):
        window, mask = masks[index]
        full_mask[window] = mask
    return [
        max((sets.compute_dice(cell, other) for other in predicted), default=0)
        for cell in field.cells
    ]


def report_cytoplasm(data: Path, segmenter: str) -> None:
    rows = []
    for name, fields in (
        ("ISBI 2014 synthetic, held-out half", sets.load_isbi_synthetic(data)[1::2]),
        ("ISBI 2014 synthetic, tuned half", sets.load_isbi_synthetic(data)[::2]),
        ("SIPaKMeD, one field", [sets.load_sipakmed_field(data)]),
    ):
        scores = np.concatenate([score_cells(field, segmenter) for field in fields])
        rows.append(
            [name, len(scores), np.mean(scores > 0.7), scores[scores > 0.7].mean(), scores.mean()]
        )
    print_scores(["", "Cells", "Share with Dice > 0.7", "Their Dice", "Dice of all"], rows)


def report_recall(data: Path, segmenter: str) -> None:
    """Report the detection rate by class, for held-out Herlev cells pasted on a blank field."""
    crops, rows = [crop for crop in sets.load_herlev(data) if crop.is_held_out_from(segmenter)], []
    for kind in sorted({crop.kind for crop in crops}):
        hits = []
        for density, parts in smears.extract_cell_densities(
            (c.pixels, c.parts) for c in crops if c.kind == kind
        ):
            pixels = np.uint8(235 * np.exp(-np.pad(density, ((150, 150), (150, 150), (0, 0)))))
            predicted = cellflow.find_cells(
                pixels, "cytology", sets.HERLEV_MPP, segmenter=segmenter
            ).labels(NUCLEUS)
            hits.append(count_matches(predicted, np.uint8(np.pad(parts, 150) == 2)))
        rows.append([f"`{kind}`", len(hits), np.mean(hits)])
    print_scores(["", "Cells", "Found"], rows)


def report_snake_speed(data: Path) -> None:
    """Compare with scikit-image's snake, at its defaults and from our initial contours."""
    images = [crop.pixels for crop in sets.load_herlev(data)[::17]]
    stage = RGVF()

    def run_rgvf(pixels: np.ndarray) -> None:
        patch = Patch.of(pixels)
        stage.segment(patch, stage.survey([patch]))

    def run_active_contour(pixels: np.ndarray, outlines: Sequence[np.ndarray]) -> None:
        grey = gaussian(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), 1)
        for outline in outlines:
            active_contour(grey, outline)

    def run_snakes(pyramid: Pyramid, nucleus: np.ndarray, cell: np.ndarray) -> None:
        origin = compute_centroids_and_radii(nucleus[None])[0]
        refine_nuclei(pyramid, origin, nucleus[None], "refined")
        refine_cells(pyramid, origin, cell[None], "refined")

    def resample_per_pixel(outline: np.ndarray) -> np.ndarray:
        return resample_outline(outline, round(cv2.arcLength(outline.astype(np.float32), True)))

    seconds = np.zeros(4)
    for pixels in images:
        pyramid = Pyramid(Patch.of(pixels))
        first = [np.ascontiguousarray(one) for one in crop_outlines(pyramid, edges=None)[0]]
        seconds += [
            min(measure_cpu_seconds(run_rgvf, pixels) for _ in range(3)),
            min(measure_cpu_seconds(run_snakes, pyramid, *first) for _ in range(3)),
            measure_cpu_seconds(
                run_active_contour, pixels, [resample_per_pixel(outline) for outline in first]
            ),
            measure_cpu_seconds(run_active_contour, pixels, first),
        ]
    print_scores(
        [
            "`rgvf`",
            "Cells per CPU s",
            "Over `active_contour`, a point per pixel",
            "32 and 64 points",
        ],
        (
            [name, f"{len(images) / own:.0f}", *(f"{other / own:.1f}x" for other in seconds[2:])]
            for name, own in zip(("Every step", "The two snakes"), seconds, strict=False)
        ),
    )


def write_mosaic(data: Path, path: Path, side_um: int, mpp: float) -> float:
    """A tiled JPEG slide of real fields, with no bare margin. Gives its megapixels."""
    sources = {"isbi2014/real/images": sets.ISBI_MPP, "lbc_fields": 0.5, "sipakmed/fields": 0.18}
    side, blocks = round(200 / mpp), []
    for directory, own_mpp in sources.items():
        for file in sorted((data / directory).glob("*.jpg")):
            pixels = sets.read_rgb(file)
            pixels = np.uint8(
                np.clip(pixels * (235 / np.percentile(pixels, 90, axis=(0, 1))), 0, 255)
            )
            pixels = cv2.resize(pixels, None, fx=own_mpp / mpp, fy=own_mpp / mpp)
            top, left = (np.array(pixels.shape[:2]) - side) // 2
            blocks.append(pixels[top : top + side, left : left + side])
    order = np.random.default_rng(0).integers(len(blocks), size=(side_um // 200,) * 2)
    mosaic = np.vstack([np.hstack([blocks[i] for i in row]) for row in order])
    tifffile.imwrite(path, mosaic, tile=(256, 256), compression="jpeg")
    return mosaic.size / 3e6


def time_run(slide: Path, pipeline: str, segmenter: str, mpp: float) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        options = "--pipeline", pipeline, "--segmenter", segmenter, "--mpp", mpp, "--workers", 1
        return run_cellflow("run", slide, "--out", Path(scratch, "run"), *options).cpu_s


def report_slide_speed(data: Path, segmenter: str) -> None:
    """Time whole runs, minus a run on a small slide to remove start-up."""
    rows = []
    for mpp in (0.25, 0.5):
        with tempfile.TemporaryDirectory() as scratch:
            slides = {Path(scratch, f"{side_um}.tif"): side_um for side_um in _MOSAICS_UM}
            small, large = (write_mosaic(data, *slide, mpp) for slide in slides.items())
            rates = []
            for choice in (("histology", "net"), ("cytology", segmenter)):
                less, more = (
                    min(time_run(path, *choice, mpp) for _ in range(2)) for path in slides
                )
                rates.append((large - small) / (more - less))
            rows.append(
                [str(mpp), *(f"{rate:.1f}" for rate in rates), f"{rates[0] / rates[1]:.2f}"]
            )
    print_scores(
        ["µm per pixel", "`histology`, Mpx per CPU s", "`cytology`", "Ratio of times"], rows
    )


PARTS = {
    part.__name__.removeprefix("report_"): part
    for part in (
        report_herlev,
        report_ablation,
        report_classes,
        report_nuclei,
        report_cytoplasm,
        report_recall,
        report_snake_speed,
        report_slide_speed,
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", type=Path, default=Path("../shared/data"))
    parser.add_argument("--only", action="append", choices=PARTS)
    parser.add_argument("--segmenter", choices=("net", "rgvf"), default="net")
    options = parser.parse_args()
    cv2.setNumThreads(0)
    for name in options.only or PARTS:
        print(f"### {name}\n")
        rgvf_only = PARTS[name] in (report_ablation, report_snake_speed)
        PARTS[name](options.data, *([] if rgvf_only else [options.segmenter]))


if __name__ == "__main__":
    main()
