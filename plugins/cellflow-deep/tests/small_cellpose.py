"""Cellpose with a small encoder in place of the 1 GB one that it always builds."""

from types import SimpleNamespace
from unittest import mock

from cellflow_deep.cellpose_stage import Cellpose
from segment_anything import sam_model_registry
from segment_anything.modeling import ImageEncoderViT


def patch_small_encoder():
    def build_encoder(checkpoint):
        encoder = ImageEncoderViT(embed_dim=16, depth=1, num_heads=1, out_chans=16)
        return SimpleNamespace(image_encoder=encoder)

    return mock.patch.dict(sam_model_registry, vit_l=build_encoder)


class SmallCellpose(Cellpose):
    """A subclass, so that a worker process also builds the small encoder."""

    def setup(self):
        with patch_small_encoder():
            super().setup()
