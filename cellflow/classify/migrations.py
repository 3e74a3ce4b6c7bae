"""The Python names in model files of format version 1. They are stored data: never rename them."""

from cellflow.plugins.schemas import register_migrations

register_migrations(
    "cellflow_imbalance",
    {"learners:Logistic": "logistic"},
    {"slopes_": "weights", "intercepts_": "bias"},
)
