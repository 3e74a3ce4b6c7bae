"""Measure the aggregators on a synthetic slide, against squidpy, and on public data.

    python benchmarks/aggregators.py --only scale
    python benchmarks/aggregators.py --only squidpy --cells 100000
    python benchmarks/aggregators.py --only multiplex
    python benchmarks/aggregators.py --only ki67

The squidpy comparison needs squidpy to be installed.
"""

import argparse
import resource
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from commands import print_table, run_cellflow
from scipy.spatial import KDTree

import cellflow
from cellflow.aggregate import screening
from cellflow.aggregate.chain import AggregatorChain
from cellflow.aggregate.proximity import compute_proximity
from cellflow.pipeline.parameters import configure_stage
from cellflow.stages import CellSchema, CellTable

CLASSES = "epithelial", "inflammatory", "stromal"
MPP, CELLS_PER_MM2 = 0.5, 6000
MARKERS = "Alexa 594", "Cy3", "Cy5", "DAPI", "FITC"


def generate_slide(cell_count, *, pap=False):
    """Return uniformly distributed cells, with tumour nests about 300 µm wide.

    With `pap`, the classes are Bethesda grades, which have probabilities.
    """
    rng, size = np.random.default_rng(0), int(1000 * (cell_count / CELLS_PER_MM2) ** 0.5 / MPP)
    y, x = np.sort(rng.uniform(0, size - 1, cell_count)), rng.uniform(0, size - 1, cell_count)
    is_tumour = np.sin(x / 200) * np.sin(y / 170) + 0.3 * rng.standard_normal(cell_count) > 0.3
    marker = rng.lognormal(np.where(rng.random(cell_count) < 0.2, 4, 2), 0.3).astype(np.float32)
    columns = {"x": x, "y": y, "nucleus_cd3_mean": marker, "nucleus_cd3_median": marker}
    columns["nucleus_dab_positive"] = (rng.random(cell_count) < 0.3).astype(np.float32)
    classes = screening.CLASSES[:3] if pap else CLASSES
    columns |= {f"p_{name}": rng.random(cell_count, np.float32) / 3 for name in classes if pap}
    schema = CellSchema(tuple(columns), {"class": classes})
    columns["class"] = np.where(is_tumour, 0, rng.integers(1, 3, cell_count)).astype(np.int16)
    return CellTable(schema, columns, MPP, size, size, float(size) ** 2)


def create_chain(name, table):
    return AggregatorChain({name: configure_stage("aggregator", name, {}).stage}, table.schema)


def measure_cpu_seconds(function, *arguments, **options):
    start = time.process_time()
    result = function(*arguments, **options)
    return time.process_time() - start, result


def measure_scale(options):
    """Run the aggregators one after another, retaining their results as a run does."""
    table, rows, results = generate_slide(options.cells or 2_000_000), [], []
    for name in ("density", "proximity", "compartments", "hotspots", "gating"):
        chain = create_chain(name, table)
        chain.run(generate_slide(1000))  # compiles the kernels
        seconds, result = measure_cpu_seconds(chain.run, table)
        results.append(result)
        peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
        rows.append([name, f"{seconds:.2f}", f"{peak_gb:.2f}"])
    print_table(["Aggregator", "CPU s", "Cumulative peak GB"], rows)


def compare_with_squidpy(options):
    import anndata
    import squidpy

    def run_squidpy(cells):
        data = anndata.AnnData(obs=cells[["class"]].rename(index=str))
        data.obsm["spatial"] = cells[["x", "y"]].to_numpy() * MPP
        squidpy.gr.spatial_neighbors_radius(data, radius=50.0)
        counts = data.obsp["spatial_connectivities"] @ np.eye(3)[cells["class"].cat.codes]
        squidpy.gr.nhood_enrichment(data, cluster_key="class", rng=0, show_progress_bar=False)
        return counts, data.uns["class_nhood_enrichment"]["zscore"]

    def generate_frame(cell_count):
        table = generate_slide(cell_count)
        labels = pd.Categorical.from_codes(table["class"], CLASSES)
        return pd.DataFrame({"x": table["x"], "y": table["y"], "class": labels})

    run_squidpy(generate_frame(500)), compute_proximity(generate_frame(500), mpp=MPP)
    cells = generate_frame(options.cells or 100_000)
    reference_seconds, (counts, z_scores) = measure_cpu_seconds(run_squidpy, cells)
    seconds, result = measure_cpu_seconds(compute_proximity, cells, mpp=MPP)
    print(f"CPU s: {seconds:.2f}, squidpy {reference_seconds:.2f}")
    print("Equal neighbour counts:", np.array_equal(counts, result.cells.filter(like="count_")))
    pairs = zip(*np.triu_indices(len(CLASSES)), strict=True)
    names = {f"enrichment_{CLASSES[a]}_with_{CLASSES[b]}": z_scores[a, b] for a, b in pairs}
    rows = [[name, f"{result.image[name]:.1f}", f"{z:.1f}"] for name, z in names.items()]
    print_table(["z-score", "cellflow", "squidpy"], rows)


def compare_with_inform(options):
    """Correlate the nuclear marker means of cells whose centroids are within 3 pixels."""
    stem = options.data / "multiplex" / "FIHC4__0929309_HP_IM3_2"
    reference = pd.read_csv(f"{stem}_cell_seg_data.txt", sep="\t")
    with tempfile.TemporaryDirectory() as directory:
        run_cellflow(
            *("run", f"{stem}_component_data.tif", "--out", f"{directory}/run"),
            *("--pipeline", "fluorescence", "--set", f"intensity.channels={','.join(MARKERS)}"),
        )
        cells = cellflow.open_run(f"{directory}/run").cells
    positions = reference[["Cell X Position", "Cell Y Position"]]
    distances, indices = KDTree(cells[["x", "y"]]).query(positions)
    matched, reference = cells.iloc[indices[distances <= 3]], reference[distances <= 3]
    print(f"{len(matched)} of inForm's {len(positions)} cells match one of {len(cells)}")
    rows = []
    for marker in MARKERS:
        actual = matched[f"nucleus_{marker.lower().replace(' ', '_')}_mean"]
        expected = reference.filter(like=f"Nucleus {marker} Mean").iloc[:, 0]
        rows.append([marker, f"{np.corrcoef(actual, expected)[0, 1]:.3f}"])
    print_table(["Marker", "Pearson r"], rows)


def score_ki67(options):
    """Compare Ki-67 indices with the fraction of the marked tumour nuclei that are positive."""
    points = pd.read_csv(options.data / "ki67/points.csv")
    points["image"] = points["image"].str.removeprefix("images/")
    expected = (points["class"] == "positive").groupby(points["image"]).mean()
    with tempfile.TemporaryDirectory() as directory:
        run_cellflow(
            *("run", options.data / "ki67/images", "--out", f"{directory}/run", "--mpp", 0.4),
            *("--model", "tissue-cells", "--features", "shape,intensity,haralick,embedding,dab"),
            *("--aggregators", "compartments"),
        )
        images = cellflow.open_run(f"{directory}/run").images.set_index("image")
    shares = images.filter(regex="^(tumour_(cells_)?)?nucleus_dab_positive_share$").dropna()
    errors = shares.sub(expected[shares.index], axis=0)
    print(f"{len(errors)} of {len(images)} fields have all three scores")
    rows = [[name, f"{e.abs().mean():.3f}", f"{e.mean():+.3f}"] for name, e in errors.items()]
    print_table(["Score", "Mean absolute error", "Bias"], rows)


def main():
    benchmarks = {
        "scale": measure_scale,
        "squidpy": compare_with_squidpy,
        "multiplex": compare_with_inform,
        "ki67": score_ki67,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", type=Path, default=Path("../shared/data"))
    parser.add_argument("--only", choices=benchmarks, default="scale")
    parser.add_argument("--cells", type=int, help="the number of synthetic cells")
    options = parser.parse_args()
    benchmarks[options.only](options)


if __name__ == "__main__":
    main()
