"""Crop the labelled leukocytes of three public data sets, for the blood embedding.

    python -m cytology.prepare_blood DATA_DIRECTORY OUTPUT_DIRECTORY

Cells are outlined by the `blood` pipeline, as they are in a run. The output has `images/`,
`masks/` (1 cytoplasm, 2 nucleus) and `images.csv`.
"""

import sys
from pathlib import Path

import cv2
import numpy as np
import pandas as pd

import cellflow

SIDE_PX, CELL_DIAMETER_PX = 160, 64


def list_images(data: Path) -> list[tuple[Path, str, str]]:
    """The path, source and class of each image. Platelets are never segmented."""
    images = [(path, "pbc", path.parent.name) for path in sorted(data.glob("pbc/*/*.jpg"))]
    for source in ("jtsc", "cellavision"):
        root = data / "blood" / source
        table = pd.read_csv(root / "labels.csv")
        images += [(root / image, source, label) for image, label in table.itertuples(index=False)]
    return [image for image in images if image[2] != "platelet"]


def crop_central_cell(rgb: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """Pixels and part mask of the cell at the image's centre, at a fixed cell diameter."""
    result = cellflow.find_cells(rgb, "blood")
    height, width = rgb.shape[:2]
    counts = np.bincount(result.cells[height // 3 : -height // 3, width // 3 : -width // 3].ravel())
    if len(counts) < 2:
        return None
    cell = result.cells == counts[1:].argmax() + 1
    zoom = CELL_DIAMETER_PX / (2 * np.sqrt(cell.sum() / np.pi))
    centre = np.argwhere(cell).mean(axis=0)[::-1]
    transform = np.column_stack([np.eye(2) * zoom, (SIDE_PX - 1) / 2 - zoom * centre])
    blurred = cv2.GaussianBlur(rgb, None, 0.35 / zoom) if zoom < 0.8 else rgb
    size = (SIDE_PX, SIDE_PX)
    pixels = cv2.warpAffine(blurred, transform, size, borderMode=cv2.BORDER_REPLICATE)
    parts = np.uint8(cell) + np.uint8(cell & (result.nuclei > 0))
    return pixels, cv2.warpAffine(parts, transform, size, flags=cv2.INTER_NEAREST)


def main() -> None:
    data, output_directory = map(Path, sys.argv[1:])
    for name in ("images", "masks"):
        (output_directory / name).mkdir(parents=True, exist_ok=True)
    rows = []
    for path, source, label in list_images(data):
        if crop := crop_central_cell(cv2.imread(str(path), cv2.IMREAD_COLOR_RGB)):
            name = f"{source}_{path.stem}"
            cv2.imwrite(str(output_directory / f"images/{name}.jpg"), crop[0][..., ::-1])
            cv2.imwrite(str(output_directory / f"masks/{name}.png"), crop[1])
            rows.append({"name": name, "source": source, "label": label})
    pd.DataFrame(rows).to_csv(output_directory / "images.csv", index=False)


if __name__ == "__main__":
    main()
