"""CPU time of lbp, melmp and gabor against scikit-image and OpenCV.

The peers only filter, while cellflow also gives each region's statistics. For cells, a peer
gets the better of filtering the whole tile and filtering each cell's crop.
"""

import functools

import cv2
import numpy as np
from everything.timing import measure_warm_cpu_seconds
from features_speed import load_tissue_tile, parse_data_directory
from scipy import ndimage
from skimage.feature import local_binary_pattern

from cellflow.features.gabor import gabor
from cellflow.features.patterns import lbp, melmp


def make_skimage_lbp(*rings):
    return lambda image: [local_binary_pattern(image, *ring, "uniform") for ring in rings]


def make_opencv_gabor(min_wavelength):
    """The same 5 x 8 bank: a cosine and a sine kernel for each filter."""
    kernels = []
    for wavelength in min_wavelength * 2 ** (np.arange(5) / 2):
        sigma = 0.56 * wavelength
        size = (2 * int(np.ceil(3 * sigma)) + 1,) * 2
        kernels += [
            cv2.getGaborKernel(size, sigma, angle, wavelength, 1, phase, cv2.CV_32F)
            for angle in np.pi * np.arange(8) / 8
            for phase in (0, np.pi / 2)
        ]

    def filter_all(image):
        image = image.astype(np.float32)
        for kernel in kernels:
            cv2.filter2D(image, -1, kernel)

    return filter_all


# Ours, the peer, and the margin that the peer needs around a cell.
COMPARISONS = {
    "lbp, radius 1": (functools.partial(lbp, radii_px=(1,)), make_skimage_lbp((8, 1)), 1),
    "lbp, radii 1, 2, 3": (lbp, make_skimage_lbp((8, 1), (16, 2), (24, 3)), 3),
    "melmp, against LBP on its rings": (melmp, make_skimage_lbp((8, 1), (8, 2), (8, 4), (8, 8)), 8),
    "gabor, pooled": (gabor, make_opencv_gabor(3), 0),
    "gabor, 4 x 4 blocks": (functools.partial(gabor, blocks=4), make_opencv_gabor(3), 21),
    "gabor, 6 x 6 blocks from 16 px": (
        functools.partial(gabor, blocks=6, wavelength_px=16),
        make_opencv_gabor(16),
        108,
    ),
}


def time_on_images(function, images):
    return measure_warm_cpu_seconds(lambda: [function(image) for image in images])


def compare_times(ours, peer, margin, grey, labels):
    patches = [grey[top : top + 64, :64].copy() for top in range(0, 1024, 64)]
    large = [np.tile(grey, (2, 2))]
    boxes = ndimage.find_objects(labels)[::40]
    crops = [
        grey[tuple(slice(max(s.start - margin, 0), s.stop + margin) for s in b)] for b in boxes
    ]
    count = labels.max()
    per_cell = min(time_on_images(peer, [grey]) / count, time_on_images(peer, crops) / len(crops))
    return [
        (
            time_on_images(ours, patches) / len(patches),
            time_on_images(peer, patches) / len(patches),
        ),
        (time_on_images(ours, large), time_on_images(peer, large)),
        (measure_warm_cpu_seconds(lambda: ours(grey, labels)) / count, per_cell),
    ]


def main():
    rgb, labels = load_tissue_tile(parse_data_directory(__doc__))
    grey = cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)
    print("| Speed over the peer (our ms) | 64 x 64 patch | 2048 x 2048 image | Cell on a slide |")
    print("|---|---|---|---|")
    for name, comparison in COMPARISONS.items():
        times = compare_times(*comparison, grey, labels)
        cells = (f"{peer / ours:.1f}x ({ours * 1e3:.3g})" for ours, peer in times)
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
