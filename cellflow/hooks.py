"""The pluggy hook through which a package offers stages.

This module imports nothing heavy, so that listing stages is fast.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import pluggy

CONTRACT_VERSION = 1

# docs/architecture.md lists what a new kind needs, under "Adding a stage kind".
Kind = Literal["reader", "segmenter", "extractor", "classifier", "aggregator", "exporter"]
OfferKind = Literal[Kind, "pipeline"]

hookimpl = pluggy.HookimplMarker("cellflow")
_hookspec = pluggy.HookspecMarker("cellflow")


@dataclass(frozen=True)
class Offer:
    """The registration of one stage or pipeline.

    Attributes
    ----------
    kind : str
        A stage kind, or "pipeline".
    name : str
        The lower-case name by which users select it.
    target : str
        "module:attribute", which is imported only when the stage is used. For a pipeline,
        "package:file.toml".
    contract : int
        The version of `cellflow.stages` that the stage was written for.
    suffixes : tuple of str
        For a reader, the lower-case suffixes of the files or directories that it opens.
    """

    kind: OfferKind
    name: str
    target: str
    contract: int = 1
    suffixes: tuple[str, ...] = ()


@_hookspec
def cellflow_stages() -> Iterable[Offer]:
    """Return the offers of one package."""
    return ()
