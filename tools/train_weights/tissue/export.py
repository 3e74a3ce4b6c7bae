"""Export the trained students as the shipped files, and fit every constant that they store.

For each size, this quantizes the network, fits the post-processing on the outlined training images
and the class logits on the classed points, and writes float32 and 8-bit weights.
"""

import argparse
import copy
import tempfile
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import sources
import torch
from cellflow_deep.net import stain_augmentation, weights
from cellflow_deep.net.geometry import Example, draw_crop
from cellflow_deep.net.quantization import build_int8_model
from cellflow_deep.net.unet import UNet
from class_logits import NOT_TUMOUR, TYPING_WEIGHTS, UNLABELLED, fit_class_logits
from networks import BLOCKS_PX, STRIDE_PX
from scipy.spatial import KDTree
from sklearn.linear_model import LogisticRegression, Ridge
from sources import compute_row_weights

from cellflow.arrays.grid import Grid
from cellflow.pipeline.selection import choose_pipeline
from cellflow.processing.image_stats import compute_image_stats
from cellflow.processing.resampled_image import ResampledImage
from cellflow.readers.sources import ArraySource
from cellflow.segment.net.grid import NetworkGrid
from cellflow.segment.net.inputs import compute_stain_planes
from cellflow.segment.net.instances import DecodingParams, find_candidates, label_nuclei
from cellflow.segment.net.network import WEIGHTS_DIRECTORY, Network
from cellflow.segment.net.pooling import pool_features
from cellflow.stages import Masks

PIPELINE_MPP, MARGIN_PX, MATCH_UM, UNMARKED_UM = 0.5, 36, 3.0, 5.0
PIPELINE = choose_pipeline("histology", features=(), settings={"net.size": "v1"})
DECODING_WEIGHTS = {"monuseg/train": 1, "consep/train": 1, "nuinsseg": 1, "puma/train": 0.5}
NUINSSEG_STEP = 4
INITIAL_DECODING = DecodingParams(
    edge_logit=-0.2, min_score=0.5, min_drop=0.11, edge_gain=0.4, offset_gain=1.15, compression=10
)
DECODING_GRID = {
    "offset_gain": (1, 1.3),
    "min_drop": (0.08, 0.15),
}
"""F1 hardly depends on `edge_logit`, so it is fixed where outlines have nearly their true area."""
MIN_SCORES = np.arange(0.2, 0.51, 0.025)
CALIBRATION_COUNT, CALIBRATION_SIDE_PX = 192, 112


class Image:
    """A source image as the `histology` pipeline gives it to the segmenter."""

    def __init__(self, source: sources.SourceImage) -> None:
        pixels = source.read_pixels()
        grid = Grid.from_mpp(*pixels.shape[:2], source.mpp, PIPELINE_MPP)
        image = ResampledImage(ArraySource(pixels, source.mpp), grid)
        appearance = compute_image_stats(image, PIPELINE).appearance
        self.source, self.scale = source, grid.scale
        self.pixels = image.get_patch(grid.box, appearance).pixels

    @cached_property
    def truth(self) -> tuple[np.ndarray, np.ndarray]:
        """The label of each outlined full-resolution pixel, and its flat index in `pixels`."""
        labels = self.source.read_labels()
        rows, columns = ((np.array(np.nonzero(labels)) + 0.5) / self.scale).astype(int)
        indices = np.ravel_multi_index((rows, columns), self.pixels.shape[:2], mode="clip")
        return np.unique(labels[labels > 0], return_inverse=True)[1], indices

    def match_outlines(self, labels: np.ndarray, areas: np.ndarray) -> np.ndarray:
        """Return for each label whether it has an IoU > 0.5 with an outlined nucleus."""
        true_labels, indices = self.truth
        codes = true_labels * len(areas) + labels.ravel()[indices]
        pairs, overlaps = np.unique(codes, return_counts=True)
        true, predicted = np.divmod(pairs, len(areas))
        unions = np.bincount(true_labels)[true] + areas[predicted] * self.scale**2 - overlaps
        return np.isin(np.arange(len(areas)), predicted[(overlaps > unions / 2) & (predicted > 0)])

    def match_points(self, centroids: np.ndarray) -> np.ndarray:
        """Return the class of the point at each centroid, or NOT_TUMOUR or UNLABELLED."""
        points, labels = self.source.points, np.full(len(centroids), UNLABELLED)
        if len(points):
            tree = KDTree((points[:, 1::-1] + 0.5) / self.scale - 0.5)
            distances, nearest = tree.query(np.nan_to_num(centroids))
            is_classed = (distances * PIPELINE_MPP < MATCH_UM) & (points[nearest, 2] >= 0)
            labels[is_classed] = points[nearest[is_classed], 2]
            if self.source.dataset == "ki67":
                labels[distances * PIPELINE_MPP > UNMARKED_UM] = NOT_TUMOUR
        return labels


@dataclass
class Inference:
    image: Image
    grid: NetworkGrid
    maps: np.ndarray
    features: np.ndarray

    @classmethod
    def from_image(cls, network: Network, image: Image, block_px: int) -> Inference:
        grid = NetworkGrid(image.pixels.shape[:2], (0, 0), block_px, STRIDE_PX)
        return cls(image, grid, *network.predict_image(image.pixels, grid, compute_stain_planes))

    def pool_features(self, masks: Masks, feature_scale: float) -> np.ndarray:
        count = self.features.shape[2]
        projection = np.eye(count + 1, count, dtype=np.float32) * np.float32(feature_scale)
        return pool_features(self.features, self.grid, masks, projection)


def load_images(data_directory: Path, datasets) -> list[Image]:
    config, images = sources.read_config(), []
    for name in datasets:
        step = NUINSSEG_STEP if name == "nuinsseg" else 1
        listed = sources.list_images(data_directory, name, config[name])[::step]
        images += [Image(source) for source in listed if not source.is_holdout]
    return images


def measure_radius_px(network: UNet) -> int:
    """Return the distance from an output to the furthest input pixel that affects it."""
    network, side, radius = copy.deepcopy(network).fold_batch_norm(), 352, 0
    for parameter in network.parameters():
        torch.nn.init.constant_(parameter, 1 / parameter[0].numel()).requires_grad_(False)
    for position in range(side // 2, side // 2 + STRIDE_PX, 2):
        planes = torch.ones(1, 3, STRIDE_PX, side, requires_grad=True)
        network(planes)[0][0, 0, 0, position // 2].backward()
        columns = planes.grad.sum((0, 1, 2)).nonzero()
        radius = max(radius, position + 1 - int(columns.min()), int(columns.max()) - position)
    return radius + 4  # resampling the input and the output also interpolates


def draw_calibration_inputs(images: list[Image], block_px: int) -> torch.Tensor:
    rng, planes = np.random.default_rng(0), []
    for image in rng.choice(images, CALIBRATION_COUNT):
        example = Example(image.pixels, np.zeros(image.pixels.shape[:2], np.float32), 1)
        crop = draw_crop(example, rng, side=CALIBRATION_SIDE_PX, zoom=STRIDE_PX / block_px)
        planes.append(compute_stain_planes(stain_augmentation.augment_stain(*crop, rng)[0]))
    return torch.from_numpy(np.stack(planes))


def fit_scorer(inferences: list[Inference], params: DecodingParams) -> tuple[float, DecodingParams]:
    """Fit the candidate score and its threshold; return the weighted mean F1 too."""
    features, is_matched, image_indices = [], [], []
    for index, inference in enumerate(inferences):
        candidates = find_candidates(inference.maps, inference.grid, params)
        is_valid = candidates.areas >= 8 * inference.grid.downsample**2
        is_valid[0] = False
        features.append(candidates.features[is_valid])
        matches = inference.image.match_outlines(candidates.labels, candidates.areas)
        is_matched.append(matches[is_valid])
        image_indices.append(np.full(is_valid.sum(), index))
    features, is_matched, image_indices = map(np.concatenate, (features, is_matched, image_indices))
    datasets = np.array([inference.image.source.dataset for inference in inferences])
    row_weights = compute_row_weights(datasets[image_indices], DECODING_WEIGHTS)
    scorer = LogisticRegression(C=10, solver="newton-cholesky")
    scores = scorer.fit(features, is_matched, row_weights).predict_proba(features)[:, 1]
    true_counts = [inference.image.truth[0].max(initial=0) + 1 for inference in inferences]

    def compute_mean_f1(min_score: float) -> float:
        counts, matched_counts = (
            np.bincount(image_indices, (scores >= min_score) & mask, len(inferences))
            for mask in (True, is_matched)
        )
        f1_scores = 2 * matched_counts / (counts + true_counts)
        return np.average(f1_scores, weights=compute_row_weights(datasets, DECODING_WEIGHTS))

    min_score = max(MIN_SCORES, key=compute_mean_f1)
    return compute_mean_f1(min_score), replace(
        params,
        min_score=round(float(min_score), 3),
        score_weights=tuple(scorer.coef_[0].round(3).tolist()),
        score_bias=round(float(scorer.intercept_[0]), 3),
    )


def fit_decoding(inferences: list[Inference]) -> DecodingParams:
    """Search each parameter of DECODING_GRID in turn."""
    best = fit_scorer(inferences, INITIAL_DECODING)
    for name, values in DECODING_GRID.items():
        fits = [fit_scorer(inferences, replace(best[1], **{name: value})) for value in values]
        print(name, {v: round(float(fit[0]), 4) for v, fit in zip(values, fits, strict=True)})
        best = max(best, *fits, key=lambda fit: fit[0])
    return best[1]


def export_size(size: str, checkpoint: Path, images: list[Image], out: Path, reference):
    """Write both files of one size. Return the reference cells, or create them if None.

    They are the first size's masks and features. The other sizes regress their own onto those.
    """
    network, block_px = UNet.from_state_dict(torch.load(checkpoint)), BLOCKS_PX[size]
    config = {
        "stride_px": STRIDE_PX,
        "radius_px": measure_radius_px(network),
        "margin_px": MARGIN_PX,
        "working_mpp": PIPELINE_MPP * block_px / STRIDE_PX,
    }
    inputs = draw_calibration_inputs(images, block_px)
    int8_model = build_int8_model(network, inputs, rgb_input=True, with_features=True)
    with tempfile.TemporaryDirectory() as directory:
        weights.save_model(int8_model, Path(directory, "a"), signal="stain", config=config)
        session = Network(Path(directory, "a"))
    inferences = [Inference.from_image(session, image, block_px) for image in images]
    outlined = [i for i in inferences if i.image.source.dataset in DECODING_WEIGHTS]
    decoding = fit_decoding(outlined)
    print(size, config, decoding, flush=True)

    inferences = [i for i in inferences if i.image.source.dataset in TYPING_WEIGHTS]
    if reference:
        masks = reference[0]
    else:
        masks = [Masks.from_labels(label_nuclei(i.maps, i.grid, decoding)) for i in inferences]
    pairs, scale = list(zip(inferences, masks, strict=True)), session.config.feature_scale
    features = np.concatenate([i.pool_features(one, scale) for i, one in pairs])
    is_valid = np.isfinite(features[:, 0])
    classes = np.concatenate([i.image.match_points(one.centroids()) for i, one in pairs])
    datasets = np.repeat([i.image.source.dataset for i in inferences], list(map(len, masks)))
    logits = fit_class_logits(features[is_valid], classes[is_valid], datasets[is_valid])
    mapping = np.eye(features.shape[1] + 1, features.shape[1])
    if reference:
        ridge = Ridge().fit(features[is_valid].astype(float), reference[1][is_valid])
        mapping = np.vstack([ridge.coef_.T, ridge.intercept_])
        r2 = ridge.score(features[is_valid], reference[1][is_valid])
        print(f"{size}: mean R² of the reference features {r2:.3f}")
    config |= {
        "decoding": asdict(decoding),
        "projection": np.hstack([logits, mapping]).round(5).tolist(),
    }
    float_model = weights.build_float_model(network, with_features=True)
    for model, suffix in ((float_model, ""), (int8_model, ".int8")):
        path = out / f"stain-v2-{size}{suffix}.onnx"
        weights.save_model(model, path, signal="stain", config=config)
    return reference or (masks, features)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory of the public datasets")
    parser.add_argument("checkpoints", type=Path, help="the --out directory of train.py")
    parser.add_argument("--out", type=Path, default=WEIGHTS_DIRECTORY)
    args = parser.parse_args()
    images, reference = load_images(args.data, DECODING_WEIGHTS | TYPING_WEIGHTS), None
    for size in BLOCKS_PX:  # the first size defines the embedding's features
        reference = export_size(size, args.checkpoints / f"{size}.pt", images, args.out, reference)


if __name__ == "__main__":
    main()
