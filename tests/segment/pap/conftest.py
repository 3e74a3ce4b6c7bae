import numpy as np
import pytest
from support.pap import Smear


@pytest.fixture
def smear():
    return Smear


@pytest.fixture
def dice():
    return lambda a, b: 2 * np.sum(a & b) / (a.sum() + b.sum())
