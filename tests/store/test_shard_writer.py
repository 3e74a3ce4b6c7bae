import itertools
import math

import numpy as np
import zarr
from hypothesis import given
from hypothesis import strategies as st

from cellflow.store.ome_zarr import ShardedArray


@given(
    dtype=st.sampled_from(["bool", "uint8", "uint32", "int16", "float32"]),
    shape=st.tuples(st.integers(1, 20), st.integers(1, 20)),
    density=st.sampled_from([0.02, 1]),
)
def test_zarr_reads_back_sharded_array(tmp_path_factory, dtype, shape, density):
    rng, directory = np.random.default_rng(0), tmp_path_factory.mktemp("zarr")
    expected = (rng.integers(-99, 99, shape) * (rng.random(shape) < density)).astype(dtype)
    array = ShardedArray(directory / "array", "yx", shape, dtype, (3, 4), (9, 8))
    array.write_metadata(directory)
    for row, column in itertools.product(
        range(math.ceil(shape[0] / 9)), range(math.ceil(shape[1] / 8))
    ):
        with array.open_shard((row, column), directory) as writer:
            writer.write_block(expected[9 * row :, 8 * column :][:9, :8], (0, 0))
    np.testing.assert_array_equal(zarr.open_array(array.path)[:], expected)
