"""Fitted decision trees as flat arrays, which are independent of the scikit-learn release."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from cellflow.stages import kernel, stored_as


@stored_as("imbalance/tree-ensemble", "roots", "columns", "thresholds", "children", "values")
@dataclass(frozen=True)
class TreeEnsemble:
    """Calling it returns the sum of each tree's leaf values. A leaf's children are -1."""

    roots: np.ndarray
    columns: np.ndarray
    thresholds: np.ndarray
    children: np.ndarray
    values: np.ndarray

    @classmethod
    def from_sklearn(cls, estimators: Sequence[Any], values: Sequence[np.ndarray]) -> Self:
        """Concatenate fitted scikit-learn trees, with each one's `values` as (node, output)."""
        trees = [estimator.tree_ for estimator in estimators]
        sizes = np.array([tree.node_count for tree in trees])
        roots = sizes.cumsum() - sizes
        children = np.hstack([[tree.children_left, tree.children_right] for tree in trees])
        return cls(
            roots,
            np.concatenate([tree.feature for tree in trees]).astype(np.int32),
            np.concatenate([tree.threshold for tree in trees]),
            np.where(children < 0, -1, children + roots.repeat(sizes)).astype(np.int32),
            np.concatenate(values).astype(np.float32),
        )

    def __call__(self, X: np.ndarray) -> np.ndarray:
        nodes = self.roots.repeat(len(X)).reshape(len(self.roots), len(X))
        _traverse_trees(X, self.columns, self.thresholds, self.children, nodes)
        scores = np.zeros((len(X), self.values.shape[1]))
        _add_leaf_values(self.values, nodes, scores)
        return scores


# The arrays come from a model file, so their indices are bounds-checked.
@kernel(boundscheck=True)
def _traverse_trees(
    X: np.ndarray,
    columns: np.ndarray,
    thresholds: np.ndarray,
    children: np.ndarray,
    nodes: np.ndarray,
) -> None:
    """Advance `nodes` (tree, row) to the leaves, level by level to avoid branch mispredictions."""
    active_rows = np.empty(len(X), np.uint64)  # unsigned indices skip the wraparound check
    for tree_nodes in nodes:
        active_count = len(X) if len(X) and children[0, tree_nodes[0]] >= 0 else 0
        for row in range(active_count):
            active_rows[row] = row
        while active_count:
            next_count = 0
            for index in range(active_count):
                row = active_rows[index]
                node = np.uint64(tree_nodes[row])
                # The sign bit selects the child, because a comparison would compile to a branch.
                margin = np.float64(thresholds[node] - X[row, np.uint64(columns[node])])
                tree_nodes[row] = child = np.uint64(children[margin.view(np.uint64) >> 63, node])
                active_rows[np.uint64(next_count)] = row
                # A child's index exceeds its parent's, so even a damaged tree terminates.
                next_count += (children[0, child] >= 0) & (child > node)
            active_count = next_count


@kernel(boundscheck=True)
def _add_leaf_values(values: np.ndarray, leaves: np.ndarray, scores: np.ndarray) -> None:
    for tree_leaves in leaves:
        for row in range(len(scores)):
            leaf = np.uint64(tree_leaves[row])
            for output in range(scores.shape[1]):
                scores[row, output] += values[leaf, output]
