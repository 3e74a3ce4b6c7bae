"""Write a trained network as its shipped ONNX file.

    python -m cytology.export detector|pap|blood PREPARED_DIRECTORY CHECKPOINT_DIRECTORY

An embedding's first columns are the class logits. The others are the leading principal components
of the network's pooled features, rotated so that standardising the columns keeps their weights.
They include early stages, which keep the colours and textures that a user's classes may need.
"""

import argparse
from pathlib import Path

import cv2
import numpy as np
import onnx
import torch
from cellflow_deep.net import weights
from cellflow_deep.net.quantization import GraphBuilder, build_int8_model
from cellflow_deep.net.unet import UNet
from export import measure_radius_px
from networks import STRIDE_PX
from scipy.stats import ortho_group
from torch import nn

from cellflow.features.embedding.crops import EMBEDDING_WIDTH
from cellflow.segment.net.network import Network, get_shipped_path
from cytology import pap_data
from cytology.augmentation import augment_pap
from cytology.quantization import add_backbone
from cytology.samplers import BloodSampler, CropSampler, PapSampler
from cytology.train_embedding import EmbeddingNetwork

CALIBRATION_SIDE_PX, SAMPLE_BATCH_COUNT, CALIBRATION_BATCH_COUNT = 128, 60, 12


def export_detector(data: Path, checkpoint: Path) -> None:
    network, rng, crops = UNet.from_state_dict(torch.load(checkpoint)), np.random.default_rng(0), []
    for field in pap_data.load_fields(data)[::2]:
        image = cv2.resize(field.image, None, None, 0.5, 0.5, cv2.INTER_AREA)
        if field.split == "train" and min(image.shape[:2]) > CALIBRATION_SIDE_PX:
            top, left = rng.integers(np.array(image.shape[:2]) - CALIBRATION_SIDE_PX)
            crops.append(image[top:, left:][:CALIBRATION_SIDE_PX, :CALIBRATION_SIDE_PX])
    absorbed = 1 - augment_pap(torch.from_numpy(np.stack(crops)).permute(0, 3, 1, 2) / 255)
    config = {"stride_px": STRIDE_PX, "radius_px": measure_radius_px(network)}
    model = build_int8_model(network, absorbed.contiguous(), rgb_input=True)
    weights.save_model(model, get_shipped_path("pap-detector", "int8"), signal="pap", config=config)


def fit_components(features: np.ndarray, widths: list[int], count: int) -> np.ndarray:
    """Return `count` axes of `features`, in which each group of `widths` columns counts equally."""
    groups = np.repeat(range(len(widths)), widths)
    scales = np.sqrt(np.bincount(groups, features.var(0)))[groups]
    axes = np.linalg.svd((features - features.mean(0)) / scales, full_matrices=False).Vh[:count]
    axes = ortho_group.rvs(count, random_state=0) @ axes / scales
    return axes / (features @ axes.T).std(0).mean()


@torch.no_grad()
def export_embedding(name: str, sampler: CropSampler, checkpoint: Path) -> None:
    network, graph = EmbeddingNetwork(len(sampler.classes)).eval(), GraphBuilder()
    network.load_state_dict(torch.load(checkpoint))
    path = get_shipped_path(f"{name}-embedding", "int8")

    def save_graph(output: str) -> None:
        model = graph.build_model({graph.add_node("Flatten", output): onnx.TensorProto.FLOAT})
        weights.save_model(model, path, signal=f"{name}-embedding", config={})

    crops = [
        sampler.crop_cells(sampler.sample_indices(32), augment=bool(index % 2))
        for index in range(SAMPLE_BATCH_COUNT)
    ]
    samples = torch.cat(crops[:CALIBRATION_BATCH_COUNT])
    pooled, widths = add_backbone(graph, network.backbone, samples)
    save_graph(pooled)
    batches = ((255 * batch).round().byte().permute(0, 2, 3, 1).numpy() for batch in crops)
    features = np.concatenate(list(map(Network(path).predict_batch, batches)))
    axes = fit_components(features, widths, EMBEDDING_WIDTH - len(sampler.classes))
    head = nn.Sequential(network.projection, network.classifier)
    logit_bias = head(torch.zeros(1, widths[-1]))[0]
    logit_weight = (head(torch.eye(widths[-1])) - logit_bias).T
    weight = np.vstack([np.pad(logit_weight, [(0, 0), (sum(widths[:-1]), 0)]), axes])
    bias = np.concatenate([logit_bias, -axes @ features.mean(0)])
    # MatMul's rounding would depend on the batch size, and therefore on the tiling.
    save_graph(
        graph.add_node("Conv", pooled, np.float32(weight[..., None, None]), np.float32(bias))
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=["detector", "pap", "blood"])
    parser.add_argument("data", type=Path)
    parser.add_argument("checkpoints", type=Path)
    args = parser.parse_args()
    torch.manual_seed(0)
    if args.name == "detector":
        export_detector(args.data, args.checkpoints / "pap-detector.pt")
        return
    sampler: CropSampler
    if args.name == "pap":
        sampler = PapSampler(args.data, args.checkpoints / "candidates.csv")
    else:
        sampler = BloodSampler(args.data)
    export_embedding(args.name, sampler, args.checkpoints / f"{args.name}-embedding.pt")


if __name__ == "__main__":
    main()
