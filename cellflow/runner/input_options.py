"""--mpp, --default-mpp and --regions, which a run directory stores for each input root."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from cellflow.pipeline.config import compute_fingerprint
from cellflow.store.records import ImageRecord

UNKNOWN_REGIONS = "?"
"""In place of a path: images keep their stored ROIs, whose files format 1 did not record."""


class InputOptions(NamedTuple):
    """`regions` is an absolute path. None means that an option is not set."""

    mpp: float | None = None
    default_mpp: float | None = None
    regions: str | None = None

    def resolve_mpp(self, manifest_mpp: float | None, file_mpp: float | None) -> float | None:
        """Return an image's pixel size. This is the only definition of the precedence."""
        return manifest_mpp or self.mpp or file_mpp or self.default_mpp

    def override_with(self, other: InputOptions) -> InputOptions:
        # A new --default-mpp would have no effect under a stored --mpp.
        mpp = other.mpp or (None if other.default_mpp else self.mpp)
        default_mpp = other.default_mpp or self.default_mpp
        return InputOptions(mpp, default_mpp, other.regions or self.regions)

    def format_flags(self) -> list[str]:
        regions = "(as stored)" if self.regions == UNKNOWN_REGIONS else self.regions
        values = {"--mpp": self.mpp, "--default-mpp": self.default_mpp, "--regions": regions}
        return [f"{flag} {value}" for flag, value in values.items() if value]

    def to_dict(self) -> dict[str, Any]:
        return {"mpp": self.mpp, "default_mpp": self.default_mpp, "regions": self.regions}

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        return cls(values["mpp"], values["default_mpp"], values["regions"])


@dataclass
class InputHistory:
    """The options of each root: under "current", and under the key of each command so far."""

    roots: dict[str, dict[str, InputOptions]] = field(default_factory=dict)
    latest: InputOptions = field(default_factory=InputOptions)

    def to_dict(self) -> dict[str, Any]:
        roots = {
            root: {key: options.to_dict() for key, options in entries.items()}
            for root, entries in self.roots.items()
        }
        return {"roots": roots, "latest": self.latest.to_dict()}

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        roots = {
            root: {key: InputOptions.from_dict(item) for key, item in entries.items()}
            for root, entries in values["roots"].items()
        }
        return cls(roots, InputOptions.from_dict(values["latest"]))


@dataclass
class InputOptionsResolver:
    """Completes the options that a command names with the stored ones.

    Attributes
    ----------
    command : str
        The fingerprint of the command's pipeline options.
    reset : bool
        Ignore the stored options and manifest columns.
    needs_mpp : bool
        Whether the pipeline fails every image that has no pixel size.
    inherited : set of str
        The stored options that were applied, as flags.
    """

    named: InputOptions
    history: InputHistory = field(default_factory=InputHistory)
    command: str = ""
    reset: bool = True
    needs_mpp: bool = False
    inherited: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        # On a new root, another root's --mpp must not override the files' own pixel sizes.
        mpp, default_mpp, regions = self.history.latest
        regions = None if regions == UNKNOWN_REGIONS else regions
        self._new_root_options = InputOptions(None, mpp or default_mpp, regions)

    def resolve(
        self, root: str, pipeline_id: str, stored: Sequence[tuple[float | None, ImageRecord]]
    ) -> InputOptions:
        """Return a root's options. `stored` has its files' manifest pixel sizes and records."""
        entries = self.history.roots.setdefault(root, {})
        if not entries and stored:
            record = stored[0][1]
            if first_entries := self.history.roots.get(record.input_root):
                entries["current"] = first_entries["current"]
            else:
                entries["current"] = entries[record.pipeline_id] = _infer_options(stored)
        key = compute_fingerprint(self.command, self.named)
        if self.reset:
            options = self.named
        elif key in entries:
            options = entries[key]
            # A nightly command keeps the pixel size with which its failed images were completed.
            if self.needs_mpp and not (options.mpp or options.default_mpp):
                options = options._replace(default_mpp=entries["current"].default_mpp)
        else:
            base = entries.get(pipeline_id) or entries.get("current", self._new_root_options)
            options = base.override_with(self.named)
        self.history.latest = entries["current"] = entries[key] = options
        self.inherited |= set(options.format_flags()) - set(self.named.format_flags())
        return options


def _infer_options(stored: Sequence[tuple[float | None, ImageRecord]]) -> InputOptions:
    """Reconstruct the options of a directory that did not store them from its records."""
    records = [record for manifest_mpp, record in stored if not manifest_mpp and record.height]
    overridden = [r.mpp for r in records if r.file_mpp and r.mpp != r.file_mpp]
    filled = [r.mpp for r in records if not r.file_mpp]
    regions = UNKNOWN_REGIONS if any(record.roi_digest for _, record in stored) else None
    if overridden:
        return InputOptions(statistics.mode(overridden), None, regions)
    return InputOptions(None, statistics.mode(filled or [None]), regions)
