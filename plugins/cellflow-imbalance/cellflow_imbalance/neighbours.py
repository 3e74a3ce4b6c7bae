"""Exact nearest-neighbour queries for `knn` predictions.

Unlike scikit-learn's, the result for a row does not depend on its batch, and ties are broken by
index, so a cell's class does not depend on the tile size.
"""

import numpy as np

from cellflow.stages import kernel

BLOCK_ROWS = 256
CHUNK_SIZE = 64


def find_nearest(queries: np.ndarray, references: np.ndarray, count: int) -> np.ndarray:
    """Return the indices of each query's `count` nearest references, by distance, then index."""
    indices = np.zeros((len(queries), count), int)
    # Shrinking the norms by the float32 error bound of a dot product gives lower distance bounds.
    factor = (1 - (queries.shape[1] + 4) * 2.0**-22) / 2
    query_terms, reference_terms = (
        factor * np.einsum("rc,rc->r", rows, rows) for rows in (queries, references)
    )
    for start in range(0, len(queries), BLOCK_ROWS):
        block = slice(start, start + BLOCK_ROWS)
        products = queries[block] @ references.T
        _select_nearest(
            queries[block],
            references,
            products,
            query_terms[block],
            reference_terms,
            indices[block],
        )
    return indices


@kernel
def _select_nearest(
    queries: np.ndarray,
    references: np.ndarray,
    products: np.ndarray,
    query_terms: np.ndarray,
    reference_terms: np.ndarray,
    indices: np.ndarray,
) -> None:
    """Prune by the BLAS products, whose rounding varies, and rank the rest by exact distance."""
    for row in range(len(queries)):
        distances, bound = np.full(indices.shape[1], np.inf), np.float32(np.inf)
        for start in range(0, len(references), CHUNK_SIZE):
            chunk = products[row, start : start + CHUNK_SIZE]
            terms = reference_terms[start : start + CHUNK_SIZE]
            has_candidate = False
            for offset in range(len(chunk)):  # branchless, so that it vectorises
                has_candidate |= terms[offset] - chunk[offset] <= bound
            for offset in range(len(chunk) * has_candidate):
                if terms[offset] - chunk[offset] <= bound:
                    distance = _compute_squared_distance(queries[row], references[start + offset])
                    _insert_sorted(distances, indices[row], distance, start + offset)
                    bound = np.float32(distances[-1] / 2 - query_terms[row])


@kernel(fastmath={"reassoc"})
def _compute_squared_distance(first: np.ndarray, second: np.ndarray) -> float:
    total = 0.0
    for column in range(len(first)):
        difference = np.float64(first[column]) - second[column]
        total += difference * difference
    return total


@kernel
def _insert_sorted(distances: np.ndarray, indices: np.ndarray, distance: float, index: int) -> None:
    rank = len(distances) - 1
    if distance < distances[rank]:
        while rank and distance < distances[rank - 1]:
            distances[rank], indices[rank] = distances[rank - 1], indices[rank - 1]
            rank -= 1
        distances[rank], indices[rank] = distance, index
