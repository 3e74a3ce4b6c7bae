from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")

SHARED = Path(__file__).parents[2] / "shared"
# These files take longest, so they start first, and the workers finish together.
LONGEST_FILES = ("test_slurm.py", "test_examples.py", "test_fault_tolerance.py", "test_scale.py")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.name not in LONGEST_FILES)


@pytest.fixture(scope="session")
def data():
    """The directory of public test data, which is not part of the repository."""
    if not (SHARED / "data").is_dir():
        pytest.skip("needs the public test data in ../shared/data")
    return SHARED / "data"
