"""Neural networks on PyTorch: a classifier, an extractor and adapters for two segmenters."""

from cellflow.hooks import Offer, hookimpl


@hookimpl
def cellflow_stages() -> list[Offer]:
    return [
        Offer("extractor", "deep", "cellflow_deep.extractor:Deep"),
        Offer("classifier", "cnn", "cellflow_deep.cnn:CNN"),
        Offer("segmenter", "cellpose", "cellflow_deep.cellpose_stage:Cellpose"),
        Offer("segmenter", "stardist", "cellflow_deep.stardist_stage:StarDist"),
        Offer("pipeline", "cervical-deep", "cellflow_deep:cervical-deep.toml"),
    ]
