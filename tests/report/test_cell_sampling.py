import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from cellflow.report.cell_sampling import CellSampler, CellSummary


@given(st.integers(0, 400), st.integers(1, 150), st.integers(0, 99))
def test_sample_is_independent_of_chunk_size(count, batch, seed):
    rng, ones = np.random.default_rng(seed), np.ones(count)
    centres, classes = rng.uniform(0, 999, (count, 2)), rng.integers(0, 3, count)
    scores = rng.integers(0, 30, count) / 30
    cells = CellSummary(
        np.arange(count), centres, ones, ones, classes, ones[:, None], scores, ones[:, None]
    )
    whole, streamed = CellSampler((1000, 1000), 5), CellSampler((1000, 1000), 5)
    whole.add_cells(cells)
    for start in range(0, count or 1, batch):
        streamed.add_cells(cells.take(slice(start, start + batch)))
    assert whole.select_cells(9).rows.tolist() == streamed.select_cells(9).rows.tolist()
    assert whole.select_cells(0).rows.tolist() == np.argsort(-scores, kind="stable")[:5].tolist()
    assert whole.select_centres() == streamed.select_centres()
    assert sorted(whole.encode_density()["layers"]) == sorted(streamed.encode_density()["layers"])
