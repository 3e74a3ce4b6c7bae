"""The `screening` aggregator: a ranking score and an adequacy count for a Pap slide."""

import numpy as np

from cellflow.aggregate.base import require_classes
from cellflow.stages import (
    Aggregation,
    Aggregator,
    AggregatorOutputs,
    CellflowError,
    CellSchema,
    CellTable,
    Column,
)

NORMAL, LOW_GRADE, HIGH_GRADE, OTHER = CLASSES = "NILM", "low-grade", "high-grade", "other"
_RANK_WEIGHTS = 0.7 ** np.arange(8)
_LOW_GRADE_WEIGHT, _MAX_LOGIT = 0.5, 12.0


class Screening(Aggregator):
    """Ranks Pap slides by their most abnormal cells, for a model with Bethesda's grades."""

    def outputs(self, schema: CellSchema) -> AggregatorOutputs:
        if missing := [name for name in CLASSES[:3] if name not in require_classes(schema)]:
            raise CellflowError(
                f"needs a model with the class {missing[0]}, such as --model pap-bethesda"
            )
        return AggregatorOutputs(
            image=[
                Column("screening_score", "Mean logit of the most abnormal cells"),
                Column("squamous_cell_count", "Cells of any grade, for the slide's adequacy"),
            ]
        )

    def aggregate(self, cells: CellTable) -> Aggregation:
        counts = dict(zip(cells.schema.classes, cells.count_classes(), strict=True))
        score = compute_screening_score(cells[f"p_{LOW_GRADE}"], cells[f"p_{HIGH_GRADE}"])
        count = int(sum(counts[name] for name in CLASSES[:3]))
        return Aggregation(image={"screening_score": score, "squamous_cell_count": count})


def compute_screening_score(low_grade: np.ndarray, high_grade: np.ndarray) -> float:
    """Return the weighted mean logit of the eight most abnormal cells; NaN without cells.

    The score depends on no other cell, so thousands of doubtful cells do not outweigh a few clear
    ones, as they would in a fraction of abnormal cells.

    Parameters
    ----------
    low_grade, high_grade : ndarray of shape (cell_count,)
        Each cell's probability of that grade.

    Examples
    --------
    >>> doubtful, clear = np.full(500, 0.6), np.full(3, 0.999)
    >>> compute_screening_score(0 * doubtful, doubtful) < compute_screening_score(0 * clear, clear)
    True
    """
    low_grade, high_grade = np.asarray(low_grade, float), np.asarray(high_grade, float)
    with np.errstate(divide="ignore"):
        logits = np.log(high_grade + _LOW_GRADE_WEIGHT * low_grade)
        logits -= np.log((1 - high_grade - low_grade).clip(0))
    top = np.sort(logits[~np.isnan(logits)])[::-1][: len(_RANK_WEIGHTS)]
    if not len(top):
        return float("nan")
    return float(np.average(top.clip(-_MAX_LOGIT, _MAX_LOGIT), weights=_RANK_WEIGHTS[: len(top)]))
