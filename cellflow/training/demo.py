"""`cellflow demo`: the built-in model `tissue-cells` on a sample tissue section."""

from collections.abc import Callable
from importlib import resources, util
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import Image

from cellflow.errors import CellflowError
from cellflow.runner.run import run
from cellflow.store.results import Run
from cellflow.store.run_directory import RunDirectory

_FIELD_PX, _FIELDS_PER_SIDE = 256, 3
# The sample states no pixel size; this one gives its nuclei a typical diameter.
_ASSUMED_MPP = 0.5


def run_demo(
    out: Path,
    print_message: Callable[[str], None],
    progress: Callable[[dict[str, Any]], None] | None = None,
) -> Run:
    """Write the demo's images to `out`/demo/images, and analyse them into `out`."""
    if not util.find_spec("skimage"):
        raise CellflowError("the demo's image comes with scikit-image: pip install scikit-image")
    section = np.array(Image.open(str(resources.files("skimage") / "data/ihc.png")).convert("RGB"))
    image_directory = RunDirectory.create(out).root / "demo" / "images"
    image_directory.mkdir(parents=True, exist_ok=True)
    for name, pixels in _create_cohort(section).items():
        if not (path := image_directory / f"{name}.png").exists():
            Image.fromarray(pixels).save(path)
    print_message(
        "Typing the nuclei of a colon section, nine fields of it, and three degraded fields:\n"
        f"  cellflow run {out}/demo/images --model tissue-cells --mpp {_ASSUMED_MPP} --out {out}"
    )
    return run(image_directory, out, model="tissue-cells", mpp=_ASSUMED_MPP, progress=progress)


def _create_cohort(section: np.ndarray) -> dict[str, np.ndarray]:
    images = {"whole-section": section}
    starts = np.linspace(0, len(section) - _FIELD_PX, _FIELDS_PER_SIDE).astype(int)
    for row, column in np.ndindex(_FIELDS_PER_SIDE, _FIELDS_PER_SIDE):
        field = section[starts[row] :, starts[column] :][:_FIELD_PX, :_FIELD_PX]
        images[f"field-{'ABC'[row]}{column + 1}"] = field
    images["degraded-out-of-focus"] = cv2.GaussianBlur(images["field-B2"], (0, 0), 3)
    images["degraded-tinted"] = cv2.multiply(images["field-B1"], (1.1, 0.85, 1.3, 0))
    images["degraded-empty"] = np.full_like(images["field-A1"], 240)
    return images
