"""Device selection, and inference whose results do not depend on the batch."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch

_GPU_BATCH_SIZE = 16


def select_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def has_bfloat16(device: torch.device) -> bool:
    """Return whether `device` supports bfloat16 natively; emulation is far slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(torch.cpu._is_avx512_bf16_supported())


@contextmanager
def limit_to_one_thread() -> Iterator[None]:
    """Use one thread and deterministic cuDNN kernels, then restore the caller's settings."""
    previous_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with torch.backends.cudnn.flags(enabled=True, deterministic=True):
            yield
    finally:
        torch.set_num_threads(previous_count)


def predict_in_fixed_batches(
    network: Callable[..., torch.Tensor],
    load_inputs: Callable[[np.ndarray], Sequence[np.ndarray]],
    shape: tuple[int, int],
    device: torch.device,
) -> np.ndarray:
    """Fill a table of `shape`, computing `table[rows] = network(*load_inputs(rows))`.

    Rounding depends on the batch size, so that is fixed: 1 on a CPU, which gains little from
    batching, and 16 on a GPU, where the last row is repeated to fill the batch.
    """
    batch_size = _GPU_BATCH_SIZE if device.type == "cuda" else 1
    table = np.empty(shape, np.float32)
    with limit_to_one_thread(), torch.inference_mode():
        for start in range(0, len(table), batch_size):
            rows = np.arange(start, start + batch_size).clip(max=len(table) - 1)
            inputs = (torch.from_numpy(array).to(device) for array in load_inputs(rows))
            table[rows] = network(*inputs).float().cpu().numpy()
    return table


def apply_dihedral(images: torch.Tensor, index: int) -> torch.Tensor:
    """Apply one of the 8 rotations and reflections, ordered so that early ones differ most."""
    transposed, flipped_axes = _DIHEDRAL_TRANSFORMS[index]
    return (images.transpose(-2, -1) if transposed else images).flip(flipped_axes)


_DIHEDRAL_TRANSFORMS = (
    *((False, ()), (True, (-2,)), (False, (-1,)), (True, (-2, -1))),
    *((False, (-2, -1)), (True, (-1,)), (False, (-2,)), (True, ())),
)
