"""The driver's counters, from which both the progress bar and the status file are made."""

import math
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from cellflow.store.records import Partition
from cellflow.store.run_directory import RunDirectory
from cellflow.store.status import (
    HEARTBEAT_INTERVAL_S,
    Status,
    create_status,
    get_status_path,
    identify_process,
    read_previous_counts,
    write_final_status,
)

if TYPE_CHECKING:
    from cellflow.runner.planning.plan import Plan

_MAX_LISTED_FAILURES = 100
_CALLBACK_INTERVAL_S = 0.25
_DEFAULT_TILE_PIXELS = 2048**2


class Progress:
    """Counts work in working pixels. A tiled image's amount is an estimate until it is tiled.

    Attributes
    ----------
    extra : dict
        Further entries of the status.
    copy_failures : dict
        The error of each image whose pixels could not be copied.
    """

    def __init__(self, directory: RunDirectory, callback: Callable[[Status], None] | None) -> None:
        self._directory, self._callback = directory, callback
        self.state, self.phase, self.error = "running", "planning", ""
        self.worker_count = self.capacity = self.new_count = self.pixels_left = 0
        self.extra: dict[str, Any] = {
            "driver": identify_process(os.getpid()),
            "started": time.time(),
        }
        self.copy_failures: dict[str, str] = {}
        self._copied_fraction: float | None = None
        self._lock = threading.RLock()
        self._tiles: Counter[str] = Counter()
        self._counts: Counter[str] = Counter()
        self._partition_counts: dict[str, Counter[str]] = {}
        self._failures: dict[str, list[dict[str, str]]] = {}
        self._remaining: dict[str, list[int]] = {}  # each partition's pixels and tiles
        self._pixels_done = 0
        self._rate_start: tuple[float, int] | None = None
        self._previous_counts: Status = {}
        self._listed: set[str] | None = None

    def start_plan(self, plan: Plan) -> None:
        segmenter = plan.pipeline.fingerprints[0]
        with self._lock:
            self._listed = plan.listed
            for partition in plan.partitions:
                self.update_counts(partition)
                pixels = plan.count_pending_pixels(partition.images)
                self.pixels_left += pixels
                for record in partition.images:
                    is_pending = record.status == "due"
                    if is_pending and partition.is_batch:
                        self._tiles["total"] += 1
                    elif is_pending and segmenter not in record.stage_fingerprints:
                        tile_count = math.ceil(pixels / _DEFAULT_TILE_PIXELS)
                        self._remaining[partition.name] = [pixels, tile_count]
                        self._tiles["total"] += tile_count
                    elif record.status in ("due", "done") and record.image in plan.listed:
                        self._remaining[partition.name] = [0 if partition.is_batch else pixels, 0]
                        self._tiles.update(total=record.tile_count, reused=record.tile_count)

    @property
    def tiles_left(self) -> int:
        return self._tiles["total"] - self._tiles["computed"] - self._tiles["reused"]

    def set_remaining(self, partition_name: str, pixels: int, tiles: int) -> None:
        """Replace the estimate of a tiled image's remaining work."""
        with self._lock:
            estimated_pixels, estimated_tiles = self._remaining.get(partition_name, (0, 0))
            self.pixels_left += pixels - estimated_pixels
            self._tiles["total"] += tiles - estimated_tiles
            self._remaining[partition_name] = [pixels, tiles]

    def advance(
        self, pixels: int, *, computed: int = 0, reused: int = 0, partition_name: str = ""
    ) -> None:
        """Count finished pixels, and the tiles that were `computed` or `reused` for them."""
        with self._lock:
            self._pixels_done += pixels
            self.pixels_left -= pixels
            self._tiles.update(computed=computed, reused=reused)
            if partition_name:
                self._remaining[partition_name][0] -= pixels
                self._remaining[partition_name][1] -= computed + reused
            if pixels and not self._rate_start:
                # The first task includes the workers' start-up, so the rate leaves it out.
                self._rate_start = time.monotonic(), self._pixels_done

    def set_copied_fraction(self, fraction: float) -> None:
        """Report the progress of --keep-pixels, which follows the analysis."""
        with self._lock:
            self.phase, self._copied_fraction, self._rate_start = "copying pixels", fraction, None

    def update_counts(self, partition: Partition) -> None:
        """Replace a partition's contribution to the counts of images and cells."""
        listed = self._listed or ()
        failed = [record for record in partition.images if record.status == "failed"]
        counts: Counter[str] = Counter(record.status for record in partition.images)
        counts["cells"] = sum(record.accepted_count for record in partition.images)
        counts["listed_failed"] = sum(record.image in listed for record in failed)
        counts["absent"] = sum(record.image not in listed for record in partition.images)
        with self._lock:
            self._counts.subtract(self._partition_counts.get(partition.name, {}))
            self._counts.update(counts)
            self._partition_counts[partition.name] = counts
            self._failures.pop(partition.name, None)
            if failed:
                failures = [{"image": record.image, "error": record.error} for record in failed]
                self._failures[partition.name] = failures

    @property
    def failed_count(self) -> int:
        """The number of failed images among this run's inputs."""
        return self._counts["listed_failed"]

    def get_status(self) -> Status:
        with self._lock:
            status = create_status(self.state)
            counts, is_running = self._counts, self.state == "running"
            status["cells"] = counts["cells"]
            status["images"] = {key: counts[key] for key in ("done", "failed", "waiting", "absent")}
            status["images"]["total"] = counts["due"] + counts["done"] + counts["failed"]
            status["tiles"] = {key: self._tiles[key] for key in ("total", "computed", "reused")}
            copy_failures = [
                {"image": image, "error": f"its pixels were not kept: {error}"}
                for image, error in self.copy_failures.items()
            ]
            for failures in (*self._failures.values(), copy_failures):
                status["failures"] += failures[: _MAX_LISTED_FAILURES - len(status["failures"])]
            if self._listed is None:
                status |= self._previous_counts
            rate = 0.0
            if self._rate_start:
                start_time, start_pixels = self._rate_start
                rate = (self._pixels_done - start_pixels) / max(time.monotonic() - start_time, 1e-3)
            total = self._pixels_done + self.pixels_left
            fraction = self._pixels_done / total if total else float(not is_running)
            if is_running and self._copied_fraction is not None:
                fraction = self._copied_fraction
            return status | self.extra | {
                "new": self.new_count,
                "phase": self.phase if is_running else "",
                "error": self.error,
                "fraction": fraction,
                "megapixels_per_second": round(rate / 1e6, 2),
                "seconds_left": round(self.pixels_left / rate) if rate and is_running else None,
                "workers": self.worker_count if is_running else 0,
                "heartbeat": time.time(),
            }  # fmt: skip

    def _write_heartbeat(self) -> None:
        with suppress(OSError):  # the run itself reports a full disk
            path = get_status_path(self._directory)
            self._directory.write_json(path, self.get_status(), sync=False)

    @contextmanager
    def send_heartbeats(self) -> Iterator[None]:
        """Write the status from a thread, so that a busy driver is not taken for a dead one."""
        stop = threading.Event()

        def report_periodically() -> None:
            last_write = time.monotonic()
            while not stop.wait(_CALLBACK_INTERVAL_S):
                if self._callback:
                    self._callback(self.get_status())
                if time.monotonic() - last_write >= HEARTBEAT_INTERVAL_S:
                    self._write_heartbeat()
                    last_write = time.monotonic()

        self._previous_counts = read_previous_counts(self._directory)
        self._write_heartbeat()
        thread = threading.Thread(target=report_periodically, daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()
            write_final_status(self._directory, self.get_status())
