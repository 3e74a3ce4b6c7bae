"""Built-in segmenters, which find cells in pixels."""

from cellflow.hooks import Offer, hookimpl


@hookimpl
def cellflow_stages() -> list[Offer]:
    return [
        Offer("segmenter", "net", "cellflow.segment.net.stage:Net"),
        Offer("segmenter", "watershed", "cellflow.segment.watershed:Watershed"),
        Offer("segmenter", "whole-image", "cellflow.segment.whole_image:WholeImage"),
        Offer("segmenter", "masks", "cellflow.segment.given.stage:GivenMasks"),
        Offer("segmenter", "rgvf", "cellflow.segment.pap.stage:RGVF"),
        Offer("segmenter", "elm-pixels", "cellflow.segment.blood.stage:ELMPixels"),
    ]
