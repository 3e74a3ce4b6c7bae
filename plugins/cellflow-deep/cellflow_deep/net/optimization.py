"""The training loop."""

import time
from collections.abc import Callable

import numpy as np
import torch

from cellflow_deep.net.unet import UNet

type Sample = tuple[np.ndarray, np.ndarray]
"""An input and its targets, both float32 (y, x, channel)."""
type LossFunction = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]

BATCH_SIZE = 8
_WARMUP_FRACTION, _DECAY_FRACTION = 0.02, 0.7
_FREEZE_NORM_FRACTION, _MIN_FREEZE_NORM_STEP = 0.85, 500
_REFERENCE_WEIGHT_STD = 0.1
_LOG_INTERVAL_S = 30


def fit_network(
    network: UNet,
    draw_sample: Callable[[], Sample],
    compute_loss: LossFunction,
    *,
    steps: int,
    learning_rate: float,
    log: Callable[[str], None] = print,
) -> None:
    """Train `network` in place, on a GPU if there is one."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    network.to(device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
    # Muon needs far fewer steps than Adam on the inner convolutions, but takes only matrices.
    inner_kernels = [p for p in network.parameters() if p.ndim == 4][1:-1]
    other_parameters = [p for p in network.parameters() if all(p is not k for k in inner_kernels)]
    matrices = [_view_as_matrix(kernel.detach()) for kernel in inner_kernels]
    # Folded layers differ widely in magnitude, so each one's rate is scaled by its own.
    factors = [float(m.std()) / _REFERENCE_WEIGHT_STD if network.is_folded else 1 for m in matrices]
    groups = [{"params": [m], "lr_factor": f} for m, f in zip(matrices, factors, strict=True)]
    optimizers = [
        torch.optim.Muon(groups, learning_rate, weight_decay=0.03, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(other_parameters, learning_rate, weight_decay=0, fused=True),
    ]
    use_bfloat16 = device.type == "cuda" or torch.cpu.get_capabilities().get("avx512_bf16", False)
    losses, logged_at = [], time.monotonic()
    for step in range(steps):
        inputs, targets = (
            torch.from_numpy(np.stack(arrays)).permute(0, 3, 1, 2).to(device)
            for arrays in zip(*(draw_sample() for _ in range(BATCH_SIZE)), strict=True)
        )
        if step == max(int(_FREEZE_NORM_FRACTION * steps), _MIN_FREEZE_NORM_STEP):
            network.eval()  # batch statistics are noisy, so the last steps use the running ones
        network.zero_grad()
        with torch.autocast(device.type, torch.bfloat16, enabled=use_bfloat16):
            maps, _ = network(inputs)
        loss = compute_loss(maps.float().contiguous(), targets.contiguous())
        loss.backward()
        for matrix, kernel in zip(matrices, inner_kernels, strict=True):
            assert kernel.grad is not None
            matrix.grad = _view_as_matrix(kernel.grad)
        schedule = min(
            (step + 1) / steps / _WARMUP_FRACTION, 1, (1 - step / steps) / _DECAY_FRACTION
        )
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"] = learning_rate * schedule * group.get("lr_factor", 1)
            optimizer.step()
        losses.append(loss.item())
        if time.monotonic() > logged_at + _LOG_INTERVAL_S or step == steps - 1:
            log(f"step {step + 1} of {steps}: loss {np.mean(losses):.4f}")
            losses, logged_at = [], time.monotonic()
    network.to("cpu", memory_format=torch.contiguous_format).eval()  # type: ignore[call-overload]


def _view_as_matrix(kernel: torch.Tensor) -> torch.Tensor:
    return kernel.permute(0, 2, 3, 1).view(len(kernel), -1)
