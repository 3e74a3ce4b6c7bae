"""The inputs that a run directory has seen, so that it recognises one at a new path."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from cellflow.readers.discovery import Listing
from cellflow.store.records import ImageRecord
from cellflow.store.run_directory import RunDirectory

_MAX_COMPARED_FILES = 200


@dataclass
class InputRoots:
    """An input root is a directory, manifest or file that a command named.

    Attributes
    ----------
    prefixes : dict
        By root, the prefix of the names of its images.
    moved : dict
        By the path of a remounted or copied root, the path by which it was first known.
    """

    prefixes: dict[str, str]
    moved: dict[str, str]

    @classmethod
    def load(cls, directory: RunDirectory) -> Self:
        values = directory.read_description().get("inputs", {})
        return cls(values.get("prefixes", {}), values.get("moved", {}))

    def to_dict(self) -> dict[str, Any]:
        return {"prefixes": self.prefixes, "moved": self.moved}

    def get_first_path(self, root: str) -> str:
        return self.moved.get(root, root)

    def match_new_roots(
        self,
        listings: Mapping[str, Listing],
        records: Mapping[str, ImageRecord],
        is_same_file: Callable[[str, ImageRecord], bool],
    ) -> None:
        """Identify a new root with an earlier one if most of their equally named files are equal.

        A similar path is no evidence: next month's directory may have the same name and file names.
        """
        taken = {self.get_first_path(root) for root in listings}
        prefixes = set(self.prefixes.values())
        for root in [root for root in listings if root not in self.prefixes]:
            votes: defaultdict[str, Counter[bool]] = defaultdict(Counter)
            files = listings[root].files
            for file in files[:: 1 + len(files) // _MAX_COMPARED_FILES]:
                for record in filter(None, (records.get(p + file.name) for p in prefixes)):
                    votes[record.input_root][is_same_file(file.path, record)] += 1
            candidates = [
                (counts[True], _count_common_suffix(root, first_path), first_path)
                for first_path, counts in votes.items()
                if counts[True] > counts[False] and first_path not in taken
            ]
            if candidates:
                self.moved[root] = first_path = max(candidates)[-1]
                self.prefixes[root] = self.prefixes.get(first_path, "")
                taken.add(first_path)


def _count_common_suffix(first: str, second: str) -> int:
    """Count the trailing components that two paths share."""
    pairs = zip(reversed(Path(first).parts), reversed(Path(second).parts), strict=False)
    return [*(a == b for a, b in pairs), False].index(False)
