"""Look up stages and pipelines by kind and name among the installed packages."""

import difflib
import functools
import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import entry_points
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cellflow.errors import CellflowError
from cellflow.hooks import CONTRACT_VERSION, Kind, Offer, OfferKind
from cellflow.plugins import discovery

if TYPE_CHECKING:
    from sklearn.base import BaseEstimator

CORE_PACKAGE = "cellflow-imaging"


@dataclass(frozen=True)
class Entry:
    """An offer, and the installed package that registered it."""

    offer: Offer
    package: str
    package_version: str

    def __str__(self) -> str:
        return f"the {self.offer.kind} '{self.offer.name}' of {self.package}"

    def load(self) -> Any:
        """Import and return the stage's class."""
        self._check_usable()
        try:
            return pkgutil.resolve_name(self.offer.target)
        except (Exception, SystemExit) as error:
            raise CellflowError(f"{self} failed to load: {error!r}") from error

    def get_pipeline_path(self) -> Path:
        """Return the path of a pipeline's TOML file."""
        self._check_usable()
        package, _, name = self.offer.target.partition(":")
        return discovery.locate_module(package) / name

    def _check_usable(self) -> None:
        if message := find_name_conflict(self.offer.kind, self.offer.name):
            raise CellflowError(message)
        if self.offer.contract != CONTRACT_VERSION:
            raise CellflowError(discovery.format_contract_mismatch(str(self), self.offer.contract))


class _Registry:
    """The entries of all installed packages, and an error message for each that failed to load."""

    def __init__(self) -> None:
        self.scan_entry_points(refresh=False)

    def scan_entry_points(self, *, refresh: bool) -> None:
        entries, load_errors = [], []
        get_name_and_version = functools.cache(lambda dist: (dist.name, dist.version))
        for entry_point in entry_points(group="cellflow"):
            package, version = get_name_and_version(entry_point.dist)
            try:
                offers = (
                    discovery.call_hook(entry_point)
                    if package == CORE_PACKAGE
                    else discovery.read_manifest_offers(entry_point)
                )
                if offers is None:
                    offers = discovery.call_hook_cached(entry_point, refresh=refresh)
            except (Exception, SystemExit) as error:
                load_errors.append(f"the plugin {package} failed to load: {error!r}")
            else:
                entries += [Entry(offer, package, version) for offer in offers]
        self.entries, self.load_errors, self.is_refreshed = entries, load_errors, refresh


_get_registry = functools.cache(_Registry)


def refresh_entries() -> None:
    """Call every plugin's hook, once per process, instead of using its cached offers."""
    if not _get_registry().is_refreshed:
        _get_registry().scan_entry_points(refresh=True)


def list_entries(kind: OfferKind | None = None) -> list[Entry]:
    """Return the entries of one `kind`, or by default those of all stages but no pipelines."""
    entries = _get_registry().entries
    if kind is None:
        return [entry for entry in entries if entry.offer.kind != "pipeline"]
    return [entry for entry in entries if entry.offer.kind == kind]


def get_load_errors() -> list[str]:
    """Return an error message for each plugin that failed to load."""
    return _get_registry().load_errors


def find_entries(kind: OfferKind | None, name: str) -> list[Entry]:
    """Return the entries called `name`, ignoring letter case."""
    return [entry for entry in list_entries(kind) if entry.offer.name == name.lower()]


def find_name_conflict(kind: OfferKind, name: str) -> str | None:
    """Return an error message if several packages offer `name`, and otherwise None."""
    packages = [entry.package for entry in find_entries(kind, name)]
    return format_name_conflict(packages, kind, name) if len(packages) > 1 else None


def format_name_conflict(packages: list[str], kind: OfferKind, name: str) -> str:
    return f"{' and '.join(packages)} both offer the {kind} '{name}'; uninstall one of them"


def find_stage(kind: Kind | None, name: str) -> Entry:
    """Return the only stage called `name`. `kind` may be None unless two kinds share the name."""
    if not find_entries(kind, name):
        refresh_entries()
    matches = find_entries(kind, name)
    if not matches:
        names = sorted(entry.offer.name for entry in list_entries(kind))
        similar = difflib.get_close_matches(name, names, 1)
        hint = f"did you mean '{similar[0]}'?" if similar else f"choose from {', '.join(names)}"
        message = f"there is no {kind or 'stage'} '{name}'; {hint}"
        raise CellflowError("\n".join([message, *get_load_errors()]))
    # "masks" is a segmenter and an exporter. The latter is only ever selected by its kind.
    matches = [entry for entry in matches if entry.offer.kind != "exporter"] or matches
    if len(kinds := sorted({entry.offer.kind for entry in matches})) > 1:
        raise CellflowError(f"'{name}' has two kinds; give --kind {' or '.join(kinds)}")
    if conflict := find_name_conflict(matches[0].offer.kind, name):
        raise CellflowError(conflict)
    return matches[0]


def make_classifier(name: str, **parameters: Any) -> BaseEstimator:
    """Instantiate an installed classifier.

    Parameters
    ----------
    name : str
        The name that `cellflow plugins` lists.
    **parameters
        Passed to the estimator's `set_params`.

    Returns
    -------
    sklearn.base.BaseEstimator
        An unfitted estimator.

    Raises
    ------
    CellflowError
        If `name` or a parameter is unknown.

    Examples
    --------
    >>> make_classifier("elm", random_state=0).random_state
    0
    """
    return configure_classifier(name, find_stage("classifier", name).load(), parameters)


def configure_classifier(
    name: str, estimator_class: Any, parameters: Mapping[str, Any]
) -> BaseEstimator:
    """Instantiate `estimator_class` with `parameters`. Error messages call it `name`."""
    estimator = estimator_class()
    valid_names = estimator.get_params(deep=False)
    for key in parameters:
        if key.partition("__")[0] not in valid_names:
            raise CellflowError(f"{name} has no parameter '{key}'; it has {', '.join(valid_names)}")
    return estimator.set_params(**parameters)
