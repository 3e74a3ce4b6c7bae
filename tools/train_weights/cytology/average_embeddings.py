"""Average checkpoints of one Pap embedding's training rounds, which reduces their variance.

python -m cytology.average_embeddings PREPARED_DIRECTORY OUTPUT_DIRECTORY CHECKPOINT...
"""

import sys
from pathlib import Path

import torch
from optimization import DEVICE, save_checkpoint
from torch.optim import swa_utils

from cytology.samplers import PapSampler
from cytology.train_embedding import EmbeddingNetwork, predict_validation_cells

BATCH_COUNT, BATCH_SIZE = 40, 96


def main() -> None:
    data, output_directory, *checkpoints = map(Path, sys.argv[1:])
    sampler = PapSampler(data, output_directory / "candidates.csv")
    states = [torch.load(path) for path in checkpoints]
    network = EmbeddingNetwork(len(sampler.classes)).to(DEVICE)
    network.load_state_dict(
        {name: torch.stack([state[name].float() for state in states]).mean(0) for name in states[0]}
    )
    batches = (
        sampler.crop_cells(sampler.sample_indices(BATCH_SIZE), augment=True)
        for _ in range(BATCH_COUNT)
    )
    swa_utils.update_bn(batches, network)
    save_checkpoint(network, output_directory / "pap-embedding.pt")
    cells = predict_validation_cells(network.eval(), sampler)
    cells.to_csv(output_directory / "pap-validation.csv", index=False)


if __name__ == "__main__":
    main()
