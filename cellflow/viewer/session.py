"""The state that all requests to one viewer share."""

import os
import threading
import time
from contextlib import suppress
from typing import TYPE_CHECKING

from cellflow.errors import CellflowError
from cellflow.store.run_directory import RunDirectory
from cellflow.viewer.background import CorrectionApplier, DebouncedTask
from cellflow.viewer.cohort import Cohort, read_results_signature
from cellflow.viewer.labelling import Labels

if TYPE_CHECKING:
    from cellflow.viewer.retraining import FeatureStore, Preview, TrainingSet

# Reloading the records of a large run that is in progress takes at most this fraction of the time.
_MAX_RELOAD_FRACTION = 0.1
_PREFETCH_DELAY_S, _APPLY_DELAY_S = 3.0, 10.0


class Session:
    """A run directory, the latest snapshot of it, and the latest retrained model."""

    def __init__(self, directory: RunDirectory) -> None:
        self.directory = directory
        self.preview: Preview | None = None
        self._features: FeatureStore | None = None
        self._labels, self._next_reload = Labels(Cohort(directory)), 0.0
        self._lock, self._features_lock, self.classes_lock = (threading.Lock() for _ in range(3))
        self._prefetch = DebouncedTask(self._prefetch_features, _PREFETCH_DELAY_S)
        self.applier = CorrectionApplier(directory, _APPLY_DELAY_S)

    @property
    def is_writable(self) -> bool:
        path = self.directory.corrections
        return os.access(path if path.exists() else self.directory.state, os.W_OK | os.X_OK)

    def get_labels(self, *, reload: bool = False) -> Labels:
        """Return the labels, and with them the cohort. `reload` picks up changes on disk."""
        if reload:
            with self._lock:
                cohort, started_at = self._labels.cohort, time.monotonic()
                can_reload = started_at >= self._next_reload
                if can_reload and cohort.signature != read_results_signature(self.directory):
                    cohort = Cohort(self.directory)
                    duration = time.monotonic() - started_at
                    self._next_reload = started_at + duration / _MAX_RELOAD_FRACTION
                if cohort is not self._labels.cohort or not self._labels.is_current():
                    self._labels = Labels(cohort, self._labels)
        return self._labels

    def get_preview(self, preview_id: str | None) -> Preview | None:
        preview = self.preview
        return preview if preview and preview.id == preview_id else None

    def _load_training_set(self) -> TrainingSet:
        from cellflow.viewer.retraining import FeatureStore, TrainingSet

        with self._features_lock:
            self._features = self._features or FeatureStore()
            return TrainingSet(self.get_labels(reload=True), self._features)

    def retrain_model(self, classifier: str) -> Preview:
        from cellflow.viewer.retraining import Preview

        self.preview = preview = Preview(self._load_training_set(), classifier)
        return preview

    def _prefetch_features(self) -> None:
        with suppress(CellflowError, OSError):  # a retrain reports the error
            if self.get_labels(reload=True).image_counts:
                self._load_training_set()

    def schedule_updates(self) -> None:
        """Once labelling pauses, prepare for a retrain and update the run's results."""
        self._prefetch.schedule()
        if self.is_writable:
            self.applier.task.schedule()

    def close(self) -> None:
        """Apply any corrections that the results lack."""
        self._prefetch.cancel()
        self.applier.task.cancel()
        if self.is_writable:
            self.applier.task.run()
        self.applier.task.cancel()
