"""A one-entry cache, by which stages that receive the same patch share an inference result."""

import weakref
from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np

from cellflow.stages import Appearance, Patch


class _Entry[Value](NamedTuple):
    pixels: weakref.ref[np.ndarray]
    appearance: Appearance
    key: Hashable
    value: Value


class PatchCache[Value]:
    """Holds the value of the latest patch, until its pixels are garbage collected.

    Patches match if they share the objects `pixels` and `appearance`. A tile's stages receive such
    patches, whereas each `Patch.of` has a new appearance, so a modified array never matches.
    """

    def __init__(self) -> None:
        self._entry: _Entry[Value] | None = None

    def get_or_compute(self, patch: Patch, key: Hashable, compute: Callable[[], Value]) -> Value:
        entry = self._entry
        is_same_pixels = entry is not None and entry.pixels() is patch.pixels
        if entry and is_same_pixels and entry.appearance is patch.appearance and entry.key == key:
            return entry.value
        self._entry = entry = None  # release the old value before computing
        value = compute()
        pixels = weakref.ref(patch.pixels, self._clear_entry)
        self._entry = _Entry(pixels, patch.appearance, key, value)
        return value

    def _clear_entry(self, _: object) -> None:
        self._entry = None
