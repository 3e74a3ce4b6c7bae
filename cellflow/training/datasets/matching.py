"""Assignment of labels to the detected cells of one image."""

from dataclasses import dataclass

import numpy as np

from cellflow.segment.given.polygons import Rings, points_in_ring
from cellflow.training.datasets.labels import Label

UNMATCHED = -1
_TYPICAL_NUCLEUS_UM = 6.0
# The Gaussian that weights cells by their distance from the centre, as a fraction of the image.
_CENTRE_SIGMA = 0.2


@dataclass(frozen=True)
class Detections:
    """An image's cells in full-resolution pixels: (x, y) centres, and nucleus and cell widths."""

    centres: np.ndarray
    nucleus_px: np.ndarray
    cell_px: np.ndarray
    image_shape: tuple[int, int]
    mpp: float | None

    def to_pixels(self, length_um: float) -> float:
        """Convert a length. Without a pixel size, the median nucleus is taken to be 6 µm wide."""
        if self.mpp:
            return length_um / self.mpp
        return length_um / _TYPICAL_NUCLEUS_UM * float(np.median(self.nucleus_px))


def assign_labels(
    labels: list[Label], detections: Detections, *, match_um: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return each cell's label index or `UNMATCHED`, and whether each label matched a cell.

    A higher priority wins. Within one priority, a point wins over an area, and a smaller area
    over a larger one.
    """
    label_indices = np.full(len(detections.centres), UNMATCHED)
    is_matched = np.zeros(len(labels), bool)
    for priority in sorted({label.priority for label in labels}) if len(label_indices) else ():
        subset = np.flatnonzero([label.priority == priority for label in labels])
        matches = _match_labels([labels[index] for index in subset], detections, match_um)
        cells = matches != UNMATCHED
        label_indices[cells] = subset[matches[cells]]
        is_matched[label_indices[cells]] = True
    return label_indices, is_matched


def match_points(points: np.ndarray, centres: np.ndarray, *, radius_px: float) -> np.ndarray:
    """Return each centre's point index or `UNMATCHED`, by greedy one-to-one nearest matching."""
    from scipy.spatial import KDTree

    pairs = KDTree(points).sparse_distance_matrix(KDTree(centres), radius_px, output_type="ndarray")
    matches, used_points = [UNMATCHED] * len(centres), set()
    for point, centre, _ in np.sort(pairs, order=["v", "i", "j"]).tolist():
        if matches[centre] == UNMATCHED and point not in used_points:
            matches[centre] = point
            used_points.add(point)
    return np.array(matches, int)


def find_main_cell(detections: Detections) -> int:
    """Return the index of the cell with the largest area, weighted by closeness to the centre."""
    image_size = np.array(detections.image_shape[::-1])
    offsets = ((detections.centres + 0.5) / image_size - 0.5) / _CENTRE_SIGMA
    return int(np.argmax(detections.cell_px**2 * np.exp(-0.5 * (offsets**2).sum(axis=1))))


def find_points_inside(points: np.ndarray, rings: Rings) -> np.ndarray:
    """Return the indices of the points inside an odd number of `rings`."""
    vertices = np.concatenate(rings)
    in_box = np.flatnonzero(((points >= vertices.min(0)) & (points <= vertices.max(0))).all(axis=1))
    return in_box[np.logical_xor.reduce([points_in_ring(points[in_box], ring) for ring in rings])]


def _match_labels(labels: list[Label], detections: Detections, match_um: float) -> np.ndarray:
    matches = np.full(len(detections.centres), UNMATCHED)
    areas = [(index, label.area) for index, label in enumerate(labels) if label.area]
    for index, rings in sorted(areas, key=lambda pair: -np.ptp(np.vstack(pair[1]), axis=0).prod()):
        matches[find_points_inside(detections.centres, rings)] = index
    point_indices = np.flatnonzero([bool(label.point) for label in labels])
    if len(point_indices):
        points = np.array([labels[index].point for index in point_indices])
        nearest = match_points(points, detections.centres, radius_px=detections.to_pixels(match_um))
        matches[nearest != UNMATCHED] = point_indices[nearest[nearest != UNMATCHED]]
    elif labels[0].name and not areas:
        matches[find_main_cell(detections)] = 0
    return matches
