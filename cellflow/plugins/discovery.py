"""Read the offers of one entry point, from its `cellflow.toml` or from its pluggy hook.

Calling a hook imports the plugin, which may take seconds. The result is therefore cached beside
the plugin's bytecode, until its code or the set of packages installed beside it changes.
"""

import json
import os
import sys
import tomllib
import uuid
import zlib
from contextlib import suppress
from dataclasses import asdict
from importlib.metadata import EntryPoint
from importlib.util import cache_from_source, find_spec
from pathlib import Path
from typing import Any, get_args

import pluggy

from cellflow import hooks
from cellflow.hooks import CONTRACT_VERSION, Offer, OfferKind

MANIFEST_NAME = "cellflow.toml"


def locate_module(module: str) -> Path:
    """Return a package's directory, or a module's path without its suffix, importing nothing."""
    top_level, *submodules = module.split(".")
    spec = find_spec(top_level)
    if spec is None:
        raise ModuleNotFoundError(f"No module named '{top_level}'")
    roots = spec.submodule_search_locations or [str(Path(spec.origin or top_level).with_suffix(""))]
    candidates = [Path(root, *submodules) for root in roots]
    return next(filter(Path.is_dir, candidates), candidates[0])


def read_manifest_offers(entry_point: EntryPoint) -> list[Offer] | None:
    """Parse the package's `cellflow.toml`, or return None if it has none."""
    path = locate_module(entry_point.module) / MANIFEST_NAME
    if not path.is_file():
        return None
    document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    if "contract" not in document:
        raise ValueError(f"{MANIFEST_NAME} must start with: contract = {CONTRACT_VERSION}")
    if (contract := document.pop("contract")) != CONTRACT_VERSION:
        raise ValueError(format_contract_mismatch("it", contract))
    return [
        _parse_offer(kind, name, table)
        for kind, tables in document.items()
        for name, table in (tables if isinstance(tables, dict) else {"": None}).items()
    ]


def format_contract_mismatch(subject: str, contract: object) -> str:
    return (
        f"{subject} was written for plugin contract {contract!r}, and this cellflow has contract "
        f"{CONTRACT_VERSION}; install versions that match"
    )


def _parse_offer(kind: Any, name: str, table: object) -> Offer:
    if kind not in get_args(OfferKind):
        kinds = ", ".join(get_args(OfferKind))
        raise ValueError(f"{MANIFEST_NAME} has the unknown kind '{kind}'; use {kinds}")
    is_reader = kind == "reader"
    match table:
        case {"target": str(target), "suffixes": [*suffixes], **rest} if is_reader and not rest:
            return Offer(kind, name.lower(), target, suffixes=tuple(map(str.lower, suffixes)))
        case {"target": str(target), **rest} if not is_reader and not rest:
            return Offer(kind, name.lower(), target)
    keys = "a target and a list of suffixes" if is_reader else "a target and no other key"
    raise ValueError(f"[{kind}.{name or 'NAME'}] in {MANIFEST_NAME} needs {keys}")


def call_hook(entry_point: EntryPoint) -> list[Offer]:
    """Import the plugin and call its `cellflow_stages` hook."""
    # One manager per plugin, so that a failing hook does not hide the other plugins' offers.
    manager = pluggy.PluginManager("cellflow")
    manager.add_hookspecs(hooks)
    manager.register(entry_point.load())
    offers = [offer for offers in manager.hook.cellflow_stages() for offer in offers]
    if not all(isinstance(offer, Offer) for offer in offers):
        raise TypeError("cellflow_stages() must return a list of cellflow.hooks.Offer")
    return offers


def call_hook_cached(entry_point: EntryPoint, *, refresh: bool) -> list[Offer]:
    """Return the hook's cached offers, or call it if the cache is stale or `refresh` is true."""
    location = locate_module(entry_point.module)
    source = location / "__init__.py" if location.is_dir() else location.with_suffix(".py")
    cache = Path(cache_from_source(source)).with_suffix(f".{entry_point.attr or 'offers'}.json")
    if not refresh:
        with suppress(OSError, ValueError, KeyError, TypeError):
            cached = json.loads(cache.read_bytes())
            if cached["signature"] == _compute_signature(entry_point, cached["sources"]):
                return [Offer(**o | {"suffixes": tuple(o["suffixes"])}) for o in cached["offers"]]
    offers = call_hook(entry_point)
    with suppress(OSError, TypeError):  # a read-only installation has no cache
        sources = _list_imported_files(entry_point.module.partition(".")[0])
        header = {"sources": sources, "signature": _compute_signature(entry_point, sources)}
        # Written by rename, because workers start concurrently.
        cache.parent.mkdir(parents=True, exist_ok=True)
        temporary = cache.with_suffix(f".{uuid.uuid4().hex}")
        temporary.write_text(json.dumps(header | {"offers": list(map(asdict, offers))}))
        temporary.replace(cache)
    return offers


def _list_imported_files(package: str) -> list[str]:
    modules = (m for name, m in sys.modules.copy().items() if name.split(".")[0] == package)
    return sorted(filter(None, (getattr(module, "__file__", None) for module in modules)))


def _compute_signature(entry_point: EntryPoint, sources: list[str]) -> list[object]:
    """Checksum `sources` and the installed distributions, on which a hook's offers may depend."""
    assert entry_point.dist is not None
    site = str(entry_point.dist.locate_file(""))
    distributions = sorted(name for name in os.listdir(site) if name.endswith("-info"))  # noqa: PTH208
    contents = ["/".join(distributions).encode(), *(Path(file).read_bytes() for file in sources)]
    return [str(locate_module(entry_point.module)), *map(zlib.crc32, contents)]
