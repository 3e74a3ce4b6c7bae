"""The loss, the optimizer and the training loop, which runs as one CUDA graph on a GPU."""

import time
from collections.abc import Callable
from pathlib import Path

import dataset
import torch
from cellflow_deep.net import unet
from dataset import FIRST_CLASS, FOREGROUND, LOG_RADIUS, LOG_ZOOM, OFFSET_X, OFFSET_Y, VALID
from torch.nn import functional

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TYPICAL_RADIUS_UM = 2.75
CLASS_LOSS_WEIGHT = 0.7


def enable_autocast() -> torch.autocast:
    return torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda", cache_enabled=False)


def compile_for_gpu(function: Callable) -> Callable:
    return torch.compile(function, dynamic=False, disable=DEVICE != "cuda")


def save_checkpoint(network: torch.nn.Module, path: Path) -> None:
    """Write the state dict, with the weight matrices in float16."""
    state = {name: value.cpu() for name, value in network.state_dict().items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save({name: v.half() if v.ndim > 1 else v for name, v in state.items()}, path)


def compute_loss(
    maps: torch.Tensor,
    class_logits: torch.Tensor,
    targets: torch.Tensor,
    scale_plane: int = LOG_ZOOM,
) -> torch.Tensor:
    """The segmentation and typing loss. `scale_plane` is the target of the LOG_SCALE map."""

    def pool_targets(size: int) -> torch.Tensor:
        return functional.avg_pool2d(targets, targets.shape[-1] // size)

    def get_log_radius(planes: torch.Tensor) -> torch.Tensor:
        return planes[:, LOG_RADIUS] / planes[:, FOREGROUND].clamp(min=1e-3)

    def get_weight(planes: torch.Tensor) -> torch.Tensor:
        """Scores count nuclei, not pixels, so small nuclei weigh more per pixel."""
        size_weight = (TYPICAL_RADIUS_UM / get_log_radius(planes).exp()).clamp(0.6, 2)
        return planes[:, VALID] * (1 + planes[:, FOREGROUND] * (size_weight - 1))

    cross_entropy = functional.binary_cross_entropy_with_logits
    logits = functional.interpolate(maps[:, :1], targets.shape[-1], mode="bilinear")[:, 0]
    loss = cross_entropy(logits, targets[:, FOREGROUND], get_weight(targets))
    planes = pool_targets(maps.shape[-1])
    weight, fraction, log_radius = get_weight(planes), planes[:, FOREGROUND], get_log_radius(planes)
    loss += cross_entropy(maps[:, unet.DISTANCE], planes[:, dataset.DISTANCE], weight)
    error = (
        maps[:, unet.OFFSET_Y : unet.OFFSET_X + 1] * fraction[:, None]
        - planes[:, OFFSET_Y : OFFSET_X + 1]
    )
    relative_error = (
        (error.square().sum(1) + 1e-6).sqrt()
        * dataset.OFFSET_UNIT_UM
        / log_radius.exp().clamp(min=1)
    )
    loss += 2 * (weight * relative_error).mean()
    scale_error = (maps[:, unet.LOG_SCALE] * fraction - planes[:, scale_plane]).abs()
    loss += 0.2 * (scale_error * (planes[:, VALID] > 0)).mean()
    classes = pool_targets(class_logits.shape[-1])[:, FIRST_CLASS:]
    return loss - CLASS_LOSS_WEIGHT * (classes * class_logits.log_softmax(1)).sum(1).mean()


class Optimizer:
    """AdamW, with Muon for the inner convolutions. `rate` is a tensor, for CUDA graphs."""

    def __init__(self, network: torch.nn.Module, peak_rate: float, use_muon: bool) -> None:
        self.peak_rate, self.rate = peak_rate, torch.tensor(0.0, device=DEVICE)
        self.parameters = list(network.parameters())
        self.matrices = [
            p for p in self.parameters if use_muon and p.ndim == 4 and min(p.shape[:2]) >= 16
        ]
        # Folded layers differ widely in magnitude, so each one's rate is scaled by its own.
        is_folded = getattr(network, "is_folded", False)
        self.factors = [10 * float(m.detach().std()) if is_folded else 1 for m in self.matrices]
        self.momenta = [torch.zeros_like(matrix) for matrix in self.matrices]
        others = [p for p in self.parameters if all(p is not matrix for matrix in self.matrices)]
        groups = [
            {"params": [p for p in others if (p.ndim > 1) == decays], "weight_decay": 0.05 * decays}
            for decays in (True, False)
        ]
        self.adam = torch.optim.AdamW(
            groups, self.rate, (0.9, 0.99), fused=True, capturable=DEVICE == "cuda"
        )

    @torch.no_grad()
    def step(self) -> None:
        torch.nn.utils.clip_grad_norm_(self.parameters, 2.0)
        self.adam.step()
        for matrix, momentum, factor in zip(self.matrices, self.momenta, self.factors, strict=True):
            update = matrix.grad.lerp(momentum.lerp_(matrix.grad, 0.05), 0.95).flatten(1).bfloat16()
            update = update / (update.norm() + 1e-7)
            for _ in range(5):
                gram = update @ update.T
                update = torch.addmm(
                    update,
                    torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315),
                    update,
                    beta=3.4445,
                )
            update = 0.2 * factor * max(update.shape) ** 0.5 * update.view(matrix.shape)
            matrix.sub_(self.rate * (update + 0.03 * matrix))
        for parameter in self.parameters:
            parameter.grad = None


class Trainer:
    """Steps `optimizer` on the loss of a random batch, which `sample_loss` returns."""

    def __init__(self, sample_loss: Callable[[], torch.Tensor], optimizer: Optimizer) -> None:
        self.sample_loss, self.optimizer = sample_loss, optimizer
        self.mean_loss = torch.zeros((), device=DEVICE)
        self.stream = self.graph = None
        if DEVICE == "cuda":
            self.stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
            torch.cuda.synchronize()
            with torch.cuda.stream(self.stream):
                for _ in range(3):
                    self._run_eagerly()
            with torch.cuda.graph(graph, stream=self.stream):
                self._run_eagerly()
            self.graph = graph

    def _run_eagerly(self) -> None:
        loss = self.sample_loss()
        loss.backward()
        self.optimizer.step()
        self.mean_loss.lerp_(loss.detach(), 0.01)

    def run_step(self, rate_fraction: float) -> None:
        with torch.cuda.stream(self.stream):
            self.optimizer.rate.fill_(rate_fraction * self.optimizer.peak_rate)
            if self.graph:
                self.graph.replay()
            else:
                self._run_eagerly()


def fit_models(trainers: dict[str, Trainer], seconds: float) -> None:
    """Run the trainers concurrently, decaying the learning rate to 0 at `seconds`."""
    start, step_count, next_report = time.monotonic(), 0, 0.0
    while (progress := (time.monotonic() - start) / seconds) < 1:
        for trainer in trainers.values():
            trainer.run_step(min(progress / 0.03, 1, (1 - progress) / 0.7))
        step_count += 1
        if step_count % 10 == 0:
            wait_for_device()
        if progress >= next_report:
            losses = {name: round(float(t.mean_loss), 4) for name, t in trainers.items()}
            print(f"{progress:.0%} step {step_count}", losses, flush=True)
            next_report += 0.1
    wait_for_device()
    print(f"{step_count} steps", flush=True)


def wait_for_device() -> None:
    if DEVICE == "cuda":
        torch.cuda.synchronize()
