"""Scans that list an image's marked pixels or runs, 64 pixels at a time.

A kernel that tests every pixel spends most of its time on mispredicted branches.
"""

import numpy as np

from cellflow.arrays.jit import kernel

_DE_BRUIJN = np.uint64(0x03F79D71B4CB0A89)
_BIT_INDICES = np.argsort(_DE_BRUIJN << np.arange(64, dtype=np.uint64)).astype(np.uint8)
"""The index of a word's only set bit, by the top 6 bits of its product with `_DE_BRUIJN`."""


def find_true_indices(flags: np.ndarray) -> np.ndarray:
    """Return `np.flatnonzero(flags)` as uint32, for a boolean array of under 2**32 items."""
    packed = np.packbits(flags, bitorder="little")
    words = np.zeros(-(-len(packed) // 8), "<u8")
    words.view(np.uint8)[: len(packed)] = packed
    indices = np.empty(np.bitwise_count(words).sum(), np.uint32)
    _list_set_bits(words, indices)
    return indices


def encode_runs(labels: np.ndarray) -> np.ndarray:
    """Return int32 (n, 4): the row, start, end and label of each run of one nonzero label.

    `labels` is a contiguous int32 image. The runs are in raster order.
    """
    is_start = np.empty(labels.shape, bool)
    np.not_equal(labels.ravel()[1:], labels.ravel()[:-1], out=is_start.ravel()[1:])
    is_start[:, :1] = True
    starts = find_true_indices(is_start)
    return _list_runs(labels.ravel(), labels.shape[1], starts)


@kernel
def _list_set_bits(words: np.ndarray, indices: np.ndarray) -> None:
    count, one = np.uint64(0), np.uint64(1)
    for i in range(len(words)):
        word = words[i]
        while word:
            lowest_bit = word & ~(word - one)
            indices[count] = 64 * i + _BIT_INDICES[lowest_bit * _DE_BRUIJN >> np.uint64(58)]
            word &= word - one
            count += one


@kernel
def _list_runs(labels: np.ndarray, width: int, starts: np.ndarray) -> np.ndarray:
    runs, count = np.empty((len(starts), 4), np.int32), np.uint64(0)
    y, row_start = -1, -width
    for i in range(len(starts)):
        start, end = starts[i], starts[np.uint64(i + 1)] if i + 1 < len(starts) else len(labels)
        if start == row_start + width:
            y, row_start = y + 1, row_start + width
        label = labels[start]
        runs[count, 0], runs[count, 1] = y, start - row_start
        runs[count, 2], runs[count, 3] = end - row_start, label
        count += np.uint64(label != 0)
    return runs[:count]
