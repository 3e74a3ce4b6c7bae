"""`cellflow.measure` with each extractor, from RGB pixels and labels.

A texture's peer only filters the image, while cellflow also gives each nucleus's statistics.
"""

import functools
from collections.abc import Callable, Iterator

import cv2
import numpy as np
from scipy import fft, ndimage
from skimage.color import rgb2hed
from skimage.measure import regionprops_table
from texture_speed import make_opencv_gabor, make_skimage_lbp

import cellflow
from everything.inputs import ARRAY_MPX, Inputs
from everything.timing import Case, Task

Peer = Callable[[np.ndarray, np.ndarray], object]
SIPAKMED = "area", "axis_major_length", "eccentricity", "solidity", "intensity_std"


def to_grey(rgb: np.ndarray) -> np.ndarray:
    return cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)


def sum_by_label(planes: np.ndarray, labels: np.ndarray) -> list[np.ndarray]:
    flat = labels.ravel()
    return [np.bincount(flat, plane.ravel()) for plane in np.moveaxis(planes, -1, 0)]


def measure_colour(rgb: np.ndarray, labels: np.ndarray) -> object:
    lab = cv2.cvtColor(rgb.astype(np.float32) / 255, cv2.COLOR_RGB2Lab)
    return [sum_by_label(lab**power, labels) for power in (1, 2, 3)]


def measure_dct(rgb: np.ndarray, labels: np.ndarray) -> object:
    image = to_grey(rgb)
    return [fft.dctn(image[box], norm="ortho") for box in ndimage.find_objects(labels)]


def list_peers(inputs: Inputs) -> dict[str, tuple[str, Peer | None]]:
    def make_cp_measure_peer(family: str) -> tuple[str, Peer]:
        measure = inputs.fast_stack.get_core_measurements()[family]
        options = inputs.fast_stack.FAMILIES[family]
        return "cp_measure", lambda rgb, labels: measure(labels, to_grey(rgb) / 255.0, **options)

    def make_lbp_peer(*rings: tuple[int, int]) -> tuple[str, Peer]:
        return "scikit-image's LBP", lambda rgb, _: make_skimage_lbp(*rings)(to_grey(rgb))

    near, far = (
        make_lbp_peer((8, 1), (16, 2), (24, 3)),
        make_lbp_peer((8, 1), (8, 2), (8, 4), (8, 8)),
    )
    return {
        "shape": make_cp_measure_peer("sizeshape"),
        "intensity": make_cp_measure_peer("intensity"),
        "haralick": make_cp_measure_peer("texture"),
        "gabor": ("OpenCV", lambda rgb, _: make_opencv_gabor(3)(to_grey(rgb))),
        **dict.fromkeys(("lbp", "ltp", "clbp"), near),
        **dict.fromkeys(("lmp", "melmp"), far),
        "dct": ("SciPy", measure_dct),
        "colour": ("OpenCV and NumPy", measure_colour),
        "dab": ("scikit-image", lambda rgb, labels: sum_by_label(rgb2hed(rgb)[..., 2:], labels)),
        "sipakmed": ("scikit-image", lambda rgb, labels: regionprops_table(labels, rgb, SIPAKMED)),
        "relations": ("", None),
        "rim": ("", None),
    }


def list_cases(inputs: Inputs) -> Iterator[Case]:
    @functools.cache
    def segment_tissue(megapixels: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        rgb = inputs.build_tissue(megapixels)
        result = cellflow.find_cells(rgb, mpp=0.5, settings={"net.expand_um": 3})
        return rgb, result.nuclei.astype(np.int32), result.cells

    def make_tasks(name: str, peer: Peer | None, megapixels: float) -> tuple[Task, Task | None]:
        rgb, nuclei, cells = segment_tissue(megapixels)
        whole = cells if name == "relations" else None
        return (
            lambda: cellflow.measure(rgb, nuclei, [name], cells=whole),
            peer and (lambda: peer(rgb, nuclei)),
        )

    def make_embedding_tasks(network: str, megapixels: float) -> tuple[Task, None]:
        rgb, nuclei, _ = segment_tissue(megapixels)
        options = {"mpp": 0.5, "settings": {"embedding.network": network}}
        return lambda: cellflow.measure(rgb, nuclei, "embedding", **options), None

    def make_panel_tasks(megapixels: float) -> tuple[Task, Task]:
        pixels, nuclei = inputs.build_multiplex(megapixels, 8), segment_tissue(megapixels)[1]
        measure = inputs.fast_stack.get_core_measurements()["intensity"]
        options = inputs.fast_stack.FAMILIES["intensity"]
        return (
            lambda: cellflow.measure(
                pixels, nuclei, "intensity", settings=["intensity.channels=all"]
            ),
            lambda: [measure(nuclei, pixels[..., c] / 4095.0, **options) for c in range(8)],
        )

    yield Case(
        "`intensity.channels=all`, 8 channels", "Mpx", ARRAY_MPX, make_panel_tasks, "cp_measure"
    )
    for network in ("tissue", "pap", "blood"):
        make_embeddings = functools.partial(make_embedding_tasks, network)
        yield Case(f"`embedding.network={network}`", "Mpx", ARRAY_MPX, make_embeddings)
    for name, (library, peer) in list_peers(inputs).items():
        yield Case(
            f"`{name}`", "Mpx", ARRAY_MPX, functools.partial(make_tasks, name, peer), library
        )
