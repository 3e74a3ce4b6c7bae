"""The options of a run other than its pipeline."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cellflow.arrays.grid import check_mpp
from cellflow.errors import CellflowError
from cellflow.runner.input_options import InputOptions

if TYPE_CHECKING:
    from cellflow.executors.cluster_file import ClusterFile

_MIN_TILE_SIZE, _MAX_TILE_SIZE = 16, 16384


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """The options that `run`, `train` and `evaluate` share; see docs/running.md.

    Attributes
    ----------
    progress : callable, optional
        Called with the run's status about four times a second, from another thread.
    submitted_as : mapping
        The status entries by which a detached driver claims a queued run.
    """

    mpp: float | None = None
    default_mpp: float | None = None
    tile_size: int | None = None
    tile_timeout_s: float = 1800.0
    retry_failed: bool = False
    on_finish: str | None = None
    flag: str | Sequence[str] = ()
    workers: int | None = None
    cluster: str | Path | None = None
    scheduler: str | None = None
    client: Any = None
    progress: Callable[[dict[str, Any]], None] | None = None
    submitted_as: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        check_mpp(self.mpp)
        check_mpp(self.default_mpp)
        if self.tile_size is not None and not _MIN_TILE_SIZE <= self.tile_size <= _MAX_TILE_SIZE:
            raise CellflowError(
                f"tile size must be from {_MIN_TILE_SIZE} to {_MAX_TILE_SIZE}, got {self.tile_size}"
            )
        if self.workers is not None and self.workers < 1:
            raise CellflowError(f"workers must be >= 1, got {self.workers}")
        if not self.tile_timeout_s > 0:
            raise CellflowError(f"tile timeout must be > 0 seconds, got {self.tile_timeout_s:g}")
        names = ("workers", "cluster", "scheduler", "client")
        if len(targets := [name for name in names if getattr(self, name) is not None]) > 1:
            raise CellflowError(f"give only one of {' and '.join(targets)}")
        _ = self.cluster_file  # refuses an invalid file before any work

    @cached_property
    def cluster_file(self) -> ClusterFile | None:
        if self.cluster is None:
            return None
        from cellflow.runner.execution import read_cluster_file

        return read_cluster_file(self.cluster)

    def get_input_options(self, regions: str | Path | None = None) -> InputOptions:
        path = None if regions is None else str(Path(regions).absolute())
        return InputOptions(self.mpp, self.default_mpp, path)
