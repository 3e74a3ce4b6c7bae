"""Built-in extractors, which measure cells."""

from cellflow.hooks import Offer, hookimpl

_EXTRACTORS = {
    "shape": "shape:Shape",
    "intensity": "intensity:Intensity",
    "haralick": "haralick:Haralick",
    "gabor": "gabor:Gabor",
    "lbp": "patterns:Lbp",
    "ltp": "patterns:Ltp",
    "lmp": "patterns:Lmp",
    "melmp": "patterns:Melmp",
    "clbp": "patterns:Clbp",
    "dct": "dct:Dct",
    "colour": "colour:Colour",
    "sipakmed": "sipakmed:Sipakmed",
    "relations": "relations:Relations",
    "dab": "dab:Dab",
    "embedding": "embedding:Embedding",
}


@hookimpl
def cellflow_stages() -> list[Offer]:
    return [Offer("extractor", name, f"{__name__}.{path}") for name, path in _EXTRACTORS.items()]
