"""Named checks of a stage against the plugin contract.

In a pytest file, `test_contract = as_test("rim")` makes a test case of each check.
"""

import pkgutil
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from cellflow.errors import CellflowError
from cellflow.hooks import Kind
from cellflow.pipeline.parameters import load_stage
from cellflow.plugins import registry
from cellflow.stages import BASE_CLASSES
from cellflow.testing.base import CheckSkipped, ContractViolation, StageChecks

__all__ = ["Check", "CheckResult", "as_test", "check_stage", "collect_checks"]

# Imported on demand, so that checking an extractor does not import scikit-learn.
_CHECK_CLASSES: dict[str, str] = {
    "reader": "cellflow.testing.readers:ReaderChecks",
    "segmenter": "cellflow.testing.segmenters:SegmenterChecks",
    "extractor": "cellflow.testing.extractors:ExtractorChecks",
    "exporter": "cellflow.testing.exporters:ExporterChecks",
    "classifier": "cellflow.testing.classifiers:ClassifierChecks",
    "aggregator": "cellflow.testing.aggregators:AggregatorChecks",
}
_LIBRARIES = {*sys.stdlib_module_names, "cellflow", "joblib", "numpy", "pydantic", "sklearn"}


@dataclass(frozen=True)
class CheckResult:
    """The result of one check.

    Attributes
    ----------
    check : str
        The check's name.
    status : {"passed", "failed", "skipped"}
    detail : str
        The violation, the reason for skipping, or a measurement.
    """

    check: str
    status: Literal["passed", "failed", "skipped"]
    detail: str = ""


@dataclass(frozen=True)
class Check:
    """One named check, bound to one stage."""

    name: str
    suite: StageChecks

    def run(self) -> CheckResult:
        """Run the check. An exception in the stage is returned as a failure."""
        try:
            detail = getattr(self.suite, f"check_{self.name}")()
        except CheckSkipped as reason:
            return CheckResult(self.name, "skipped", str(reason))
        except (ContractViolation, CellflowError) as error:
            return CheckResult(self.name, "failed", f"{error}{_format_location(error.__cause__)}")
        except Exception as error:
            detail = f"{type(error).__name__}: {error}{_format_location(error)}"
            return CheckResult(self.name, "failed", detail)
        return CheckResult(self.name, "passed", detail or "")


def collect_checks(
    stage: str | type,
    *,
    kind: Kind | None = None,
    parameters: Mapping[str, Any] | None = None,
    example: Any = None,
    mpp: float | None = None,
    skip: Sequence[str] = (),
) -> list[Check]:
    """List the checks of a stage without running them.

    Parameters
    ----------
    stage : str or type
        The name of an installed stage, or a stage's class.
    kind : str, optional
        Needed if two kinds share the name.
    parameters : mapping, optional
        Values that replace the stage's defaults.
    example : optional
        Replaces the synthetic input: a file for a reader, an array or a file for a segmenter or
        an extractor, (X, y) for a classifier, a `CellTable` for an aggregator, and a run
        directory for an exporter.
    mpp : float, optional
        The pixel size of `example`, in micrometres.
    skip : sequence of str
        The names of checks to leave out.

    Returns
    -------
    list of Check
    """
    suffixes: tuple[str, ...] = ()
    if isinstance(stage, str):
        entry = registry.find_stage(kind, stage)
        name, suffixes, stage_class = entry.offer.name, entry.offer.suffixes, load_stage(entry)
        stage_kind = str(entry.offer.kind)
    else:
        name, stage_class = stage.__name__, stage
        kinds = (key for key, base in BASE_CLASSES.items() if issubclass(stage, base))
        stage_kind = kind or next(kinds, "classifier")
    suite_class = pkgutil.resolve_name(_CHECK_CLASSES[stage_kind])
    if unknown := sorted(set(skip) - set(suite_class.CHECK_NAMES)):
        names = ", ".join(suite_class.CHECK_NAMES)
        raise CellflowError(f"there is no check '{unknown[0]}'; choose from {names}")
    suite = suite_class(name, stage_class, dict(parameters or {}), example, mpp, suffixes)
    if parameters or isinstance(stage, str):
        suite.build_stage()  # so that an invalid parameter is one error, not a failure per check
    return [Check(check, suite) for check in suite.CHECK_NAMES if check not in skip]


def check_stage(stage: str | type, **options: Any) -> list[CheckResult]:
    """Run all checks of a stage.

    Parameters
    ----------
    stage : str or type
        The name of an installed stage, or a stage's class.
    **options
        Passed to `collect_checks`.

    Returns
    -------
    list of CheckResult

    Raises
    ------
    AssertionError
        If a check fails. The message has a line for each failure.
    """
    results = [check.run() for check in collect_checks(stage, **options)]
    if failures := [f"{r.check}: {r.detail}" for r in results if r.status == "failed"]:
        raise AssertionError("\n".join(failures))
    return results


def as_test(stage: str | type, **options: Any) -> Callable[[Check], None]:
    """Create a pytest function with a case for each check of a stage.

    Parameters
    ----------
    stage : str or type
        The name of an installed stage, or a stage's class.
    **options
        Passed to `collect_checks`.

    Returns
    -------
    callable
        Assign it to a name that starts with `test_`, so that pytest collects it.
    """
    import pytest

    @pytest.mark.parametrize("check", collect_checks(stage, **options), ids=lambda c: c.name)
    def test_check(check: Check) -> None:
        result = check.run()
        if result.status == "skipped":
            pytest.skip(result.detail)
        if result.status == "failed":
            pytest.fail(result.detail, pytrace=False)

    return test_check


def _format_location(error: BaseException | None) -> str:
    """Return the innermost traceback line that is in the plugin's own code, or ""."""
    locations = [
        f" ({frame.f_code.co_filename}, line {line})"
        for frame, line in traceback.walk_tb(error.__traceback__ if error else None)
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES
    ]
    return locations[-1] if locations else ""
