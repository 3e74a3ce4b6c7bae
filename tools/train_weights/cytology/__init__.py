"""Training of the Pap detector, and of the Pap and leukocyte embeddings and models.

Run these modules from tools/train_weights. They share the atlas, loss and optimizer of `tissue`.
"""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tissue"))
