"""Collect the public Pap data sets into one directory, for the detector and the embedding.

    python -m cytology.prepare_pap DATA_DIRECTORY OUTPUT_DIRECTORY

The output has `images/`, `masks/` (annotated nuclei, where a source has them), `images.csv` and
`points.csv`. Test images are left out.
"""

import shutil
import sys
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
from cellflow_deep.net import smears
from scipy import ndimage

from cytology.splits import (
    CRIC_MPP,
    GRADE_BY_CLASS,
    HERLEV_MPP,
    assign_cric_splits,
    assign_herlev_splits,
)

# These sources state no pixel size, or one that their cells contradict. Each value gives normal
# nuclei about the size that they have in CRIC and Herlev.
ESTIMATED_MPP = {"cervix93": 0.375, "bttfa": 0.73, "isbi2014/real": 0.34, "sipakmed": 0.15}
STORED_MPP = 0.375
CYTOPLASM_WINDOW_UM, MAX_LEUKOCYTE_UM, MIN_STAINED_FRACTION = 20, 9.5, 0.62
SYNTHETIC_IMAGE_COUNT, SCATTERED_IMAGE_COUNT = 200, 50
SCATTER_GRID_SIZE, SCATTER_SPACING_PX = 5, 220
JPEG_OPTIONS = [cv2.IMWRITE_JPEG_QUALITY, 93]


class Collection:
    """Writes images and accumulates their table rows."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.images: list[dict[str, object]] = []
        self.points: list[tuple[str, float, float, str]] = []
        for name in ("images", "masks"):
            (directory / name).mkdir(parents=True, exist_ok=True)

    def add_image(
        self,
        image: Path | np.ndarray,
        source: str,
        mpp: float,
        *,
        split: str = "train",
        label: str = "",
        nuclei: np.ndarray | None = None,
    ) -> str:
        """Store a file or BGR array and return its name. `label` applies to all its cells."""
        name = f"{source}_{len(self.images):04}"
        path = self.directory / f"images/{name}.jpg"
        if isinstance(image, Path) and image.suffix == ".jpg" and mpp >= STORED_MPP:
            shutil.copyfile(image, path)
        else:
            pixels = cv2.imread(str(image)) if isinstance(image, Path) else image
            zoom = min(mpp / STORED_MPP, 1)
            pixels = cv2.resize(pixels, None, None, zoom, zoom, cv2.INTER_AREA)
            cv2.imwrite(str(path), pixels, JPEG_OPTIONS)
            mpp /= zoom
            if nuclei is not None:
                nuclei = cv2.resize(
                    nuclei, pixels.shape[1::-1], None, 0, 0, cv2.INTER_NEAREST_EXACT
                )
        if nuclei is not None:
            cv2.imwrite(str(self.directory / f"masks/{name}.png"), nuclei.astype(np.uint16))
            self.points += [(name, x, y, label) for y, x in compute_centroids(nuclei)]
        self.images.append(
            {"name": name, "source": source, "mpp": mpp, "split": split, "label": label}
        )
        return name

    def write_tables(self) -> None:
        pd.DataFrame(self.images).to_csv(self.directory / "images.csv", index=False)
        points = pd.DataFrame(self.points, columns=["name", "x", "y", "label"])
        points.round(1).to_csv(self.directory / "points.csv", index=False)


def compute_centroids(labels: np.ndarray) -> list[tuple[float, float]]:
    return ndimage.center_of_mass(labels > 0, labels, np.unique(labels[labels > 0]))


def read_instances(path: Path) -> np.ndarray:
    """Instance labels with holes filled, since the ISBI masks are outlines."""
    labels = cv2.imread(str(path), cv2.IMREAD_UNCHANGED)
    for index, box in enumerate(ndimage.find_objects(labels), 1):
        if box is not None:
            labels[box][ndimage.binary_fill_holes(labels[box] == index)] = index
    return labels


def remove_bare_nuclei(labels: np.ndarray, darkest_channel: np.ndarray, mpp: float) -> np.ndarray:
    """Unmark the small nuclei with little cytoplasm around them, which are leukocytes."""
    is_stained = darkest_channel < 0.88 * np.percentile(darkest_channel, 95)
    side = round(CYTOPLASM_WINDOW_UM / mpp) | 1
    stained_fraction = cv2.blur(np.float32(is_stained), (side, side))
    indices, areas = np.unique(labels[labels > 0], return_counts=True)
    is_small = 2 * np.sqrt(areas / np.pi) * mpp < MAX_LEUKOCYTE_UM
    is_bare = ndimage.mean(stained_fraction, labels, indices) < MIN_STAINED_FRACTION
    return np.where(np.isin(labels, indices[is_small & is_bare]), 0, labels)


def add_cric(collection: Collection, data: Path) -> None:
    for (image, split), rows in assign_cric_splits(data).groupby(["image", "split"]):
        if split != "test":
            name = collection.add_image(data / "cric" / image, "cric", CRIC_MPP, split=split)
            for x, y, label in rows[["x", "y", "class"]].itertuples(index=False):
                collection.points.append((name, x, y, GRADE_BY_CLASS[label]))


def add_instance_sources(collection: Collection, data: Path) -> None:
    """These have masks without grades. A case graded NILM has normal cells only."""
    grades = pd.read_csv(data / "cervix93/grades.csv", index_col="image")["diagnosis"]
    for source in ("cervix93", "bttfa", "isbi2014/real"):
        paths = sorted((data / source).glob("images/*.jpg"))
        for path in paths[::2] if source == "isbi2014/real" else paths:
            label = "mostly-normal"
            if source == "cervix93":
                label = "NILM" if grades[f"images/{path.name}"] == "NILM" else "epithelial"
            nuclei = read_instances(data / source / f"masks/{path.stem}.png")
            mpp = ESTIMATED_MPP[source]
            nuclei = remove_bare_nuclei(nuclei, cv2.imread(str(path)).min(axis=2), mpp)
            collection.add_image(path, source.split("/")[0], mpp, label=label, nuclei=nuclei)


def add_herlev(collection: Collection, data: Path) -> None:
    """Add each training cell as published and on a blank background, then synthetic smears."""
    crops = []
    cells = assign_herlev_splits(data).query("split == 'train'")
    for image, label in cells[["image", "class"]].itertuples(index=False):
        pixels = cv2.imread(str(data / "herlev" / image))
        parts = cv2.imread(str(data / "herlev" / image.replace("images", "masks")), 0)
        crops.append((pixels[..., ::-1], parts))
        nucleus, grade = np.uint8(parts == 2), GRADE_BY_CLASS[label]
        collection.add_image(pixels, "herlev", HERLEV_MPP, label=grade, nuclei=nucleus)
        for density, _ in smears.extract_cell_densities(crops[-1:]):
            isolated = np.uint8(255 * np.exp(-cv2.GaussianBlur(density, None, 0.7)))[..., ::-1]
            collection.add_image(isolated, "herlev", HERLEV_MPP, label=grade, nuclei=nucleus)
    cutouts, rng = smears.extract_cell_densities(crops), np.random.default_rng(0)
    for _ in range(SYNTHETIC_IMAGE_COUNT):
        smear = smears.synthesize_smear(cutouts, rng)
        pixels = np.atleast_3d(smear.pixels)[..., ::-1]
        nuclei = smear.nuclei.astype(np.uint16)
        collection.add_image(pixels, "synthetic", smears.MPP, label="epithelial", nuclei=nuclei)
    for _ in range(SCATTERED_IMAGE_COUNT):
        pixels, nuclei = scatter_cells(cutouts, rng)
        collection.add_image(pixels, "scattered", HERLEV_MPP, label="epithelial", nuclei=nuclei)


def scatter_cells(
    cutouts: list[tuple[np.ndarray, np.ndarray]], rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return a BGR image and nucleus labels of cells that lie alone, on a jittered grid."""
    side = SCATTER_GRID_SIZE * SCATTER_SPACING_PX
    density, nuclei = np.zeros((side, side, 3), np.float32), np.zeros((side, side), np.uint16)
    fitting = [cell for cell in cutouts if max(cell[1].shape) < SCATTER_SPACING_PX]
    for label, position in enumerate(np.ndindex(SCATTER_GRID_SIZE, SCATTER_GRID_SIZE), 1):
        stain, parts = fitting[rng.integers(len(fitting))]
        jitter = rng.integers(SCATTER_SPACING_PX - np.array(parts.shape))
        top, left = np.multiply(position, SCATTER_SPACING_PX) + jitter
        window = np.s_[top : top + len(parts), left : left + parts.shape[1]]
        density[window], nuclei[window] = stain * rng.uniform(0.7, 1.4), label * (parts == 2)
    return np.uint8(240 * np.exp(-cv2.GaussianBlur(density, None, 1)))[..., ::-1], nuclei


def add_sipakmed(collection: Collection, data: Path) -> None:
    """Add the sample fields and crops with the class in their file name. Nuclei are unmarked."""
    root, mpp = data / "sipakmed", ESTIMATED_MPP["sipakmed"]
    for path in sorted(root.glob("fields/*.jpg")):
        collection.add_image(path, "sipakmed", mpp, label="NILM")
    for path in sorted(root.glob("fields_quarter_size/*.png")):
        if not path.name.startswith("koilocytotic"):  # most cells of that field are normal
            label = "abnormal" if path.name.startswith("dysk") else "NILM"
            collection.add_image(path, "sipakmed", 4 * mpp, label=label)
    labels = {"im_Dyskeratotic": "abnormal", "im_Koilocytotic": "low-grade"}
    for path in sorted(root.glob("crops/*/*.bmp")):
        collection.add_image(path, "sipakmed", mpp, label=labels.get(path.parent.name, "NILM"))


def main() -> None:
    data, output_directory = map(Path, sys.argv[1:])
    collection = Collection(output_directory)
    for add_source in (add_cric, add_instance_sources, add_herlev, add_sipakmed):
        add_source(collection, data)
    collection.write_tables()


if __name__ == "__main__":
    main()
