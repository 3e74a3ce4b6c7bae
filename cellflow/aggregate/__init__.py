"""The built-in aggregators, which run on an image's whole cell table."""

from cellflow.hooks import Offer, hookimpl

_AGGREGATORS = (
    "density",
    "proximity",
    "compartments",
    "hotspots",
    "gating",
    "diagnosis",
    "screening",
)


@hookimpl
def cellflow_stages() -> list[Offer]:
    return [Offer("aggregator", name, f"{__name__}.{name}:{name.title()}") for name in _AGGREGATORS]
