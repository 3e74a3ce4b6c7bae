"""Apply saved corrections to a run directory's results, outside a run."""

from pathlib import Path

from cellflow.store.corrections import compute_edits_digest, list_edits
from cellflow.store.lock import DirectoryInUseError
from cellflow.store.run_directory import RunDirectory


def apply_corrections(path: str | Path) -> bool:
    """Write the saved corrections into the cell table, the totals and the report.

    No tile is computed, and the images may be offline.

    Parameters
    ----------
    path : str or Path
        The run directory.

    Returns
    -------
    bool
        False if a run holds the directory, in which case nothing was done.
    """
    directory = RunDirectory.open(path)
    description = directory.read_description()
    applied = description.get("corrections", "")
    if "pipeline" not in description or applied == compute_edits_digest(list_edits(directory)):
        return True
    # Imported here, since every export and report makes the check above.
    from cellflow.report.flagging import FlaggedClasses
    from cellflow.runner.driver import Driver
    from cellflow.runner.options import RunOptions
    from cellflow.runner.tasks.worker_config import restore_pipeline

    pipeline = restore_pipeline(description, directory)
    driver = Driver(directory, pipeline, RunOptions(), FlaggedClasses.from_pipeline(pipeline))
    try:
        driver.update_results()
    except DirectoryInUseError:
        return False
    return True
