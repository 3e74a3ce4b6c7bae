"""Train the teacher on the annotations, and then the students on the teacher's maps, on a GPU.

Both phases use OUTPUT_DIRECTORY, for `teacher.pt`, `small.pt`, `medium.pt` and `large.pt`.
"""

import argparse
import multiprocessing
from pathlib import Path

import cv2
import dataset
import networks
import sources
import synthetic
import teacher_targets
import torch
from augmentation import ColorAugmentation
from cellflow_deep.net.unet import UNet
from dataset import LOG_RADIUS, LOG_ZOOM, VALID
from optimization import (
    DEVICE,
    Optimizer,
    Trainer,
    compile_for_gpu,
    compute_loss,
    enable_autocast,
    fit_models,
    save_checkpoint,
)
from torch.nn import functional

TEACHER_RATE, STUDENT_RATE = 5e-4, 3e-3
CROP_SIDE_PX = 256
ZOOM_SIGMA_OCTAVES, OUTLIER_FRACTION = 0.22, 0.08


def load_examples(args: argparse.Namespace, config: dict[str, dict]) -> list[dataset.Example]:
    """Load the datasets, with the targets of `args.phase`."""
    images = [
        image
        for name, settings in config.items()
        for image in sources.list_images(args.data, name, settings)
        if not image.is_holdout
    ]
    outlined = [image for image in images if (image.path.parents[1] / "masks").exists()]
    cv2.setNumThreads(0)
    with multiprocessing.get_context("fork").Pool() as pool:  # before CUDA is initialized
        examples = pool.map(dataset.load_example, images, 8)
        jobs = [(outlined[seed % len(outlined)], seed) for seed in range(args.synthetic_count)]
        artifacts = pool.starmap(synthetic.create_example, jobs, 8)
        if args.phase == "students":
            teacher, pending = networks.Teacher(pretrained=False), []
            teacher.load_state_dict(torch.load(args.output_directory / "teacher.pt"))
            teacher.to(DEVICE, memory_format=torch.channels_last).eval()
            for source, example in zip(images, examples, strict=True):
                if config[source.dataset].get("points_are_detections") and len(source.points):
                    job = source, teacher_targets.predict_immunostain(teacher, example.image)
                    pending.append(
                        (example, pool.apply_async(teacher_targets.add_marked_nuclei, job))
                    )
                else:
                    example.targets = teacher_targets.blend_annotations(teacher, example)
            for example, result in pending:
                example.targets = result.get()
    return examples + artifacts


def create_trainer(
    name: str, network: torch.nn.Module, atlas: dataset.Atlas, batch_size: int
) -> Trainer:
    """A student's crops are upsampled from 0.5 µm/px to its working scale, as in a run."""
    is_teacher, augment = name == "teacher", ColorAugmentation(DEVICE)
    network.to(DEVICE, memory_format=torch.channels_last).train()

    @compile_for_gpu
    def compute_batch_loss(inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        with enable_autocast():
            maps, features = network(inputs)
            class_logits = network.class_head(features)
        scale_plane = LOG_RADIUS if is_teacher else LOG_ZOOM
        return compute_loss(maps.float(), class_logits.float(), targets, scale_plane)

    def sample_loss() -> torch.Tensor:
        zoom = (ZOOM_SIGMA_OCTAVES * torch.randn(batch_size, device=DEVICE)).exp2()
        if is_teacher:
            images, targets = atlas.sample_crops(zoom, CROP_SIDE_PX)
            return compute_batch_loss(augment(images, targets), targets)
        upsampling, side = networks.STRIDE_PX / networks.BLOCKS_PX[name], CROP_SIDE_PX // 2
        uniform = torch.rand(2, batch_size, device=DEVICE)
        is_outlier = uniform[0] < OUTLIER_FRACTION  # these train the scale estimate
        zoom = torch.where(is_outlier, (3.2 * uniform[1] - 1.6).exp2(), upsampling * zoom)
        images, targets = atlas.sample_crops(zoom, CROP_SIDE_PX)
        targets[:, VALID:] *= 1 - 0.7 * is_outlier[:, None, None, None]
        coarse = functional.interpolate(images, round(CROP_SIDE_PX / upsampling), mode="bilinear")
        images = torch.where(
            is_outlier[:, None, None, None],
            functional.avg_pool2d(images, 2),
            functional.interpolate(functional.avg_pool2d(coarse, 2), side, mode="bilinear"),
        )
        return compute_batch_loss(augment(images, targets), targets)

    rate = (TEACHER_RATE if is_teacher else STUDENT_RATE) * (batch_size / 64) ** 0.5
    return Trainer(sample_loss, Optimizer(network, rate, use_muon=not is_teacher))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("phase", choices=["teacher", "students"])
    parser.add_argument("data", type=Path, help="the directory of the public datasets")
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--seconds", type=float, required=True)
    parser.add_argument("--resume", type=Path, help="a directory of checkpoints to continue from")
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--synthetic-count", type=int, default=3200)
    args = parser.parse_args()
    config = {n: row for n, row in sources.read_config().items() if args.phase in row["weights"]}
    weights = {name: row["weights"][args.phase] for name, row in config.items()}
    atlas = dataset.Atlas(load_examples(args, config), weights, DEVICE)

    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    if args.phase == "teacher":
        models = {"teacher": networks.Teacher(pretrained=True)}
    else:
        class_count, shapes = len(networks.CLASSES), networks.STUDENTS.items()
        models = {name: UNet(*shape, class_count=class_count) for name, shape in shapes}
    trainers = {}
    for name, model in models.items():
        if args.resume:
            model.load_state_dict(torch.load(args.resume / f"{name}.pt"))
        trainers[name] = create_trainer(name, model, atlas, args.batch_size)
    fit_models(trainers, args.seconds)
    for name, model in models.items():
        save_checkpoint(model, args.output_directory / f"{name}.pt")


if __name__ == "__main__":
    main()
