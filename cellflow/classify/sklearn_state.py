"""Restore scikit-learn objects that another version of scikit-learn stored.

Its state is private, and version 1.10 added categorical splits to every tree.
"""

import inspect
from typing import Any

import numpy as np

_LEAF = _NUMERIC_FEATURE = -1


def add_missing_attributes(cls: type, state: dict[str, Any]) -> dict[str, Any]:
    """Return `state` with the defaults of the attributes that later versions have added."""
    parameters = inspect.signature(cls).parameters
    defaults = {name: p.default for name, p in parameters.items() if p.default is not p.empty}
    if "categorical_features" in parameters:
        defaults["is_categorical_"] = None
    return state | {name: value for name, value in defaults.items() if name not in state}


def build_tree(arguments: tuple[Any, ...], state: dict[str, Any]) -> Any:
    """Validate the node and feature indices, which scikit-learn follows without bounds checks."""
    from sklearn.tree._tree import NODE_DTYPE, Tree

    feature_count, class_counts, output_count, *category_counts = arguments
    stored = state["nodes"]
    splits = np.flatnonzero(stored["left_child"] != _LEAF)
    children = np.stack([stored["left_child"][splits], stored["right_child"][splits]])
    features = stored["feature"][splits]
    if not (
        0 < len(stored) == state["node_count"]
        and len(class_counts) == output_count
        and ((splits < children) & (children < len(stored))).all()
        and ((features >= 0) & (features < feature_count)).all()
    ):
        raise ValueError("a decision tree has an index out of range")
    if np.not_equal(category_counts, _NUMERIC_FEATURE).any():
        raise ValueError("a decision tree has categorical features, which are not supported")
    nodes, arguments = np.zeros(len(stored), NODE_DTYPE), arguments[:3]
    for name in set(NODE_DTYPE.names) & set(stored.dtype.names):
        nodes[name] = stored[name]
    if "split_kind" in NODE_DTYPE.names:
        nodes["split_kind"] = np.where(nodes["left_child"] == _LEAF, _LEAF, 0)
        arguments += (np.full(feature_count, _NUMERIC_FEATURE, np.intp),)
    tree = Tree(*arguments)
    tree.__setstate__(state | {"nodes": nodes})
    return tree
