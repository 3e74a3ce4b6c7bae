import json

import numpy as np
import pytest
from pydantic import ValidationError
from support.blood import compute_dice, draw_field

from cellflow.errors import CellflowError
from cellflow.segment.blood.stage import ELMPixels
from cellflow.stages import Masks, Patch


def make_example(seed, channels=(0, 1, 2)):
    smear = draw_field(seed=seed)
    return Patch.of(smear.render_rgb()[..., channels]), smear.parts


def merge_masks(masks: Masks, shape):
    merged = np.zeros(shape, bool)
    for window, mask in (masks[i] for i in range(len(masks))):
        merged[window] |= mask
    return merged


def score_dice(stage, patch, parts):
    masks = stage.segment(patch, stage.survey([patch])).masks
    truths = {"nucleus": parts == 2, "cell": parts > 0}
    return [
        compute_dice(merge_masks(masks[name], parts.shape), truth) for name, truth in truths.items()
    ]


@pytest.mark.parametrize("row_step", [1, 9], ids=["masks", "scribbles"])
def test_fit_learns_a_nonstandard_stain(row_step):
    brown = (2, 0, 1)
    rows = np.arange(256)[:, None] % row_step == 0
    examples = (make_example(seed, brown) for seed in range(3))
    stage = ELMPixels().fit((patch, np.where(rows, parts, 255)) for patch, parts in examples)
    assert max(score_dice(ELMPixels(), *make_example(7, brown))) < 0.5
    assert min(score_dice(stage, *make_example(7, brown))) > 0.92


def test_fitted_state_round_trips_and_is_deterministic():
    stage = ELMPixels(machines=2).fit([make_example(0)])
    restored = ELMPixels.model_validate(json.loads(json.dumps(stage.model_dump(mode="json"))))
    assert restored == stage == ELMPixels(machines=2).fit([make_example(0)])
    assert restored.machines == 2
    assert min(score_dice(restored, *make_example(1))) > 0.92


def test_damaged_weights_are_refused():
    stored = ELMPixels().fit([make_example(0)]).model_dump(mode="json")
    stored["learnt"]["weights"].pop()
    with pytest.raises(ValidationError, match="train again"):
        ELMPixels.model_validate(stored)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda parts: np.minimum(parts, 1), "mark no nucleus"),
        (lambda parts: np.where(parts, parts, 255), "mark no background"),
        (lambda parts: parts * 100, "may hold only"),
        (lambda parts: parts[1:], "does not fit"),
    ],
)
def test_bad_masks_are_refused(corrupt, message):
    patch, parts = make_example(0)
    with pytest.raises(CellflowError, match=message):
        ELMPixels().fit([(patch, corrupt(parts))])
