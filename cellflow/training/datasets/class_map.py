"""Mapping of label names to class codes: spelling variants, `--merge` and `--classes`."""

import collections
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from cellflow.errors import CellflowError
from cellflow.tables.class_names import ClassPatterns, normalize_spelling, select_classes
from cellflow.training.config import Merges
from cellflow.training.datasets.samples import NO_CLASS

MAX_CLASSES = 1000


@dataclass(frozen=True)
class ClassMap:
    """The sorted class `names`, the code of each selected label, and that of each model class."""

    names: list[str]
    codes: dict[str, int]
    model_codes: list[int]

    @classmethod
    def from_labels(
        cls,
        labels: Iterable[str],
        *,
        merge: Merges = (),
        include: ClassPatterns = (),
        model_classes: Sequence[str] = (),
    ) -> Self:
        """Build the map. `model_classes` keep their spelling, and are always included."""
        counts = collections.Counter(labels)
        canonical = {normalize_spelling(name): name for name in model_classes}
        for name in sorted(counts, key=lambda name: (-counts[name], name.swapcase())):
            canonical.setdefault(normalize_spelling(name), " ".join(name.split()))
        spellings = {name: canonical[normalize_spelling(name)] for name in counts}
        merged = _apply_merges({*spellings.values(), *model_classes}, merge)
        targets = {name: merged[spelling] for name, spelling in spellings.items()}
        if include:
            selected = select_classes(
                include, {*targets.values(), *spellings.values()}, "--classes"
            )
            targets = {
                n: target for n, target in targets.items() if {target, spellings[n]} & selected
            }
        names = sorted({*targets.values(), *(merged[name] for name in model_classes)})
        if len(names) > MAX_CLASSES:
            raise CellflowError(
                f"there are {len(names):,} classes, and the limit is {MAX_CLASSES:,}; check that "
                "the class column holds classes and not measurements or image names"
            )
        code_by_name = {name: code for code, name in enumerate(names)}
        codes = {name: code_by_name[target] for name, target in targets.items()}
        return cls(names, codes, [code_by_name[merged[name]] for name in model_classes])

    def get_code(self, label: str) -> int:
        return self.codes.get(label, NO_CLASS)


def _apply_merges(classes: set[str], merge: Merges) -> dict[str, str]:
    """Map each class to its merged name. The first merge that matches a class applies."""
    merges: Iterable[tuple[str, ClassPatterns]]
    if isinstance(merge, Mapping):
        merges = merge.items()
    else:
        merges = map(_parse_merge, [merge] if isinstance(merge, str) else merge)
    canonical = {normalize_spelling(name): name for name in classes}
    merged: dict[str, str] = {}
    for name, patterns in merges:
        target = canonical.setdefault(normalize_spelling(name), name)
        merged = dict.fromkeys(select_classes(patterns, classes, "--merge"), target) | merged
    return {name: merged.get(name, name) for name in classes}


def _parse_merge(text: str) -> tuple[str, str]:
    name, _, patterns = text.partition("=")
    if not name.strip() or not patterns.strip():
        raise CellflowError(f"--merge must have the form NAME=CLASS,CLASS, got '{text}'")
    return name.strip(), patterns
