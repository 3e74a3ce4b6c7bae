"""Train the Pap or blood embedding, by fine-tuning ImageNet's MobileNetV4-small on cell crops.

    python -m cytology.train_embedding pap|blood PREPARED_DIRECTORY OUTPUT_DIRECTORY

Writes `NAME-embedding.pt`, and the logits of the validation cells.
"""

import argparse
from pathlib import Path

import pandas as pd
import timm
import torch
from optimization import DEVICE, Optimizer, Trainer, enable_autocast, fit_models, save_checkpoint
from torch import nn

from cytology.samplers import BloodSampler, CropSampler, PapSampler

BACKBONE = "mobilenetv4_conv_small.e2400_r224_in1k"
BACKBONE_WIDTH, HIDDEN_WIDTH = 960, 128
INPUT_MEAN, INPUT_STD = 0.55, 0.226


class EmbeddingNetwork(nn.Module):
    """Takes RGB in 0..1. `projection` and `classifier` are linear in the pooled features."""

    def __init__(self, class_count: int, pretrained: bool = False) -> None:
        super().__init__()
        model = timm.create_model(BACKBONE, pretrained=pretrained)
        self.backbone = nn.Sequential(model.conv_stem, model.bn1, model.blocks)
        self.projection = nn.Sequential(
            nn.Linear(BACKBONE_WIDTH, HIDDEN_WIDTH),
            nn.BatchNorm1d(HIDDEN_WIDTH, affine=False),
        )
        self.classifier = nn.Linear(HIDDEN_WIDTH, class_count)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        with enable_autocast():
            features = self.backbone(normalize_images(images))
        return self.classifier(self.projection(features.float().mean((2, 3))))


def normalize_images(images: torch.Tensor) -> torch.Tensor:
    return ((images - INPUT_MEAN) / INPUT_STD).contiguous(memory_format=torch.channels_last)


def compute_label_loss(logits: torch.Tensor, likelihoods: torch.Tensor) -> torch.Tensor:
    """The negative log likelihood of each uncertain label, with label smoothing."""
    log_probabilities = logits.log_softmax(1)
    loss = -(log_probabilities + (likelihoods + 1e-4).log()).logsumexp(1)
    return 0.98 * loss - 0.02 * log_probabilities.mean(1)


@torch.no_grad()
def predict_validation_cells(network: EmbeddingNetwork, sampler: CropSampler) -> pd.DataFrame:
    cells = sampler.cells[sampler.cells["split"] == "validation"].copy()
    if len(cells):
        batches = torch.tensor(cells.index.to_list(), device=DEVICE).split(256)
        logits = [network(sampler.crop_cells(indices, augment=False)) for indices in batches]
        cells[list(sampler.classes)] = torch.cat(logits).cpu().numpy()
    return cells.round(3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=["pap", "blood"])
    parser.add_argument("data", type=Path)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--hold-out", nargs="+", default=[], help="sources to validate on only")
    parser.add_argument("--resume", type=Path, help="a checkpoint to continue from")
    parser.add_argument("--seconds", type=float, default=1000)
    parser.add_argument("--batch-size", type=int, default=64)
    args = parser.parse_args()
    sampler: CropSampler
    if args.name == "pap":
        sampler = PapSampler(args.data, args.output_directory / "candidates.csv", args.hold_out)
    else:
        sampler = BloodSampler(args.data, args.hold_out)
    torch.backends.cudnn.benchmark = True
    network = EmbeddingNetwork(len(sampler.classes), pretrained=not args.resume)
    network.to(DEVICE, memory_format=torch.channels_last)
    if args.resume:
        network.load_state_dict(torch.load(args.resume))

    def sample_loss() -> torch.Tensor:
        indices = sampler.sample_indices(args.batch_size)
        logits = network(sampler.crop_cells(indices, augment=True))
        return compute_label_loss(logits, sampler.likelihoods[indices]).mean()

    optimizer = Optimizer(network, 1.5e-3 * (args.batch_size / 256) ** 0.5, use_muon=True)
    fit_models({args.name: Trainer(sample_loss, optimizer)}, args.seconds)
    stem = "-without-".join([args.name, *args.hold_out])
    save_checkpoint(network, args.output_directory / f"{stem}-embedding.pt")
    predict_validation_cells(network.eval(), sampler).to_csv(
        args.output_directory / f"{stem}-validation.csv", index=False
    )


if __name__ == "__main__":
    main()
