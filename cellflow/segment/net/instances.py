"""Decode a network's maps into a label image of nuclei.

Each foreground pixel votes for the centroid that its offset points to. The votes and the distance
map form an elevation map, whose watershed basins are the candidates. A pixel takes the label of the
basin that it points to, and a logistic model scores each candidate.
"""

from dataclasses import dataclass

import cv2
import numpy as np

from cellflow.segment.net.components import relabel_dominant_components
from cellflow.segment.net.grid import NetworkGrid
from cellflow.segment.nuclei.basins import label_basins
from cellflow.stages import kernel

FOREGROUND, DISTANCE, OFFSET_Y, OFFSET_X, LOG_SCALE = range(5)
"""Map indices: the logits of the foreground and of the normalized distance to the boundary, the
offset to the centroid, and log2 of the input's scale relative to the training scale."""
OFFSET_UNIT = 4
"""Map pixels per unit of OFFSET_Y and OFFSET_X."""

_MIN_VOTING_LOGIT, _MIN_DISTANCE_LOGIT = -1.0, -80.0
_CONFIDENT_LOGIT, _MAX_LOGIT_DEFICIT = 2.5, 3.0
_ELEVATION_SCALE = 10_000
_COORDINATE_STEP = 2.0**-20  # in map pixels
_MIN_AREA_PX = 8  # in network pixels


@dataclass(frozen=True)
class DecodingParams:
    """The post-processing constants of one network.

    Outlines follow the contour at `edge_logit` of the foreground map. Basins with a prominence
    below `min_drop` are merged. A candidate's score is the probability that it matches a true
    nucleus, from a logistic regression on the leading columns of `Candidates.features`.

    The last three correct a network's caution, and their defaults have no effect. `edge_gain`
    widens the outlines of nuclei with a low foreground logit. `offset_gain` lengthens the offsets.
    `compression` makes the elevation logarithmic, so that a higher peak needs a larger drop.
    """

    edge_logit: float
    min_score: float
    min_drop: float = 0.12
    score_weights: tuple[float, ...] = (6.2, 4.3, -2.3, 1.8)
    score_bias: float = -6.8
    edge_gain: float = 0.0
    offset_gain: float = 1.0
    compression: float = 0.0


@dataclass(frozen=True)
class Candidates:
    """Unfiltered nuclei. `areas`, in patch pixels, and `features` have a row per label, from 0."""

    labels: np.ndarray
    areas: np.ndarray
    features: np.ndarray


def label_nuclei(maps: np.ndarray, grid: NetworkGrid, params: DecodingParams) -> np.ndarray:
    """Return int32 labels of the patch's shape for float32 `maps` (5, y, x)."""
    candidates = find_candidates(maps, grid, params)
    weights = np.array(params.score_weights)
    logits = candidates.features[:, : len(weights)] @ weights + params.score_bias
    is_accepted = logits >= np.log(params.min_score / (1 - params.min_score))
    is_accepted &= candidates.areas / grid.downsample**2 >= _MIN_AREA_PX
    is_accepted[0] = False
    new_labels = (np.cumsum(is_accepted) * is_accepted).astype(np.int32)
    relabel_dominant_components(candidates.labels, new_labels, candidates.areas)
    return candidates.labels


def find_candidates(maps: np.ndarray, grid: NetworkGrid, params: DecodingParams) -> Candidates:
    """Assign each foreground pixel to a basin, and compute the features of each basin."""
    votes = np.zeros((maps.shape[1] + 2, maps.shape[2] + 2), np.float32)
    offset_unit = OFFSET_UNIT * float(params.offset_gain)
    _accumulate_votes(maps, offset_unit, votes)
    elevation = np.zeros(votes.shape, np.uint16)
    votes = cv2.GaussianBlur(votes, (5, 5), 0.6)
    _compute_elevation(maps[DISTANCE], votes, float(params.compression), elevation)
    basins = label_basins(elevation, min_drop=params.min_drop * _ELEVATION_SCALE)

    labels, sums = np.zeros(grid.shape, np.int32), np.zeros((len(basins.peaks), 6))
    sums[:, 5] = _MIN_DISTANCE_LOGIT
    rows, columns = (
        _compute_map_coordinates(start, size, grid.downsample).clip(0, map_size - 1.001)
        for start, size, map_size in zip(grid.offset, grid.shape, maps.shape[1:], strict=True)
    )
    logits = grid.resample_output(_raise_weak_logits(maps[FOREGROUND], params.edge_gain))
    _assign_pixels(
        logits, params.edge_logit, maps, offset_unit, rows, columns, basins.labels, labels, sums
    )
    is_cut = np.zeros(len(sums), bool)
    is_cut[labels[[0, -1]]] = is_cut[labels[:, [0, -1]]] = True
    features = _compute_features(sums, sums[:, 0] / grid.downsample**2, basins.peaks, is_cut)
    return Candidates(labels, sums[:, 0], features)


def _raise_weak_logits(logits: np.ndarray, gain: float) -> np.ndarray:
    """Add `gain` times the amount by which the local maximum is below a confident logit."""
    if not gain:
        return logits
    peaks = cv2.dilate(logits, np.ones((5, 5), np.uint8))
    peaks.clip(_CONFIDENT_LOGIT - _MAX_LOGIT_DEFICIT, _CONFIDENT_LOGIT, out=peaks)
    peaks -= _CONFIDENT_LOGIT
    peaks *= -gain
    return np.add(peaks, logits, out=peaks)


def _compute_map_coordinates(start: int, size: int, downsample: float) -> np.ndarray:
    """Return the map coordinates of `size` patch pixels from `start`, in fixed point.

    Floating-point error would depend on the position in the tile, and would select the basin of a
    pixel whose quantized offset points exactly between two map pixels.
    """
    coordinates = (np.arange(size) + start + 0.5) / (2 * downsample) - 0.5
    return np.rint(coordinates / _COORDINATE_STEP) * _COORDINATE_STEP


def _compute_features(
    sums: np.ndarray, areas_px: np.ndarray, peaks: np.ndarray, is_cut: np.ndarray
) -> np.ndarray:
    """Return the mean probability, max distance, vote scatter, peak elevation and log area.

    Two more columns let the score reject slivers of nuclei that the image's border cuts.
    """
    probability, row, column, squared_norm = sums[:, 1:5].T / np.maximum(sums[:, 0], 1)
    variance, areas_px = np.maximum(squared_norm - row**2 - column**2, 0), np.maximum(areas_px, 1)
    scatter = 2 * np.sqrt(variance * np.pi / areas_px)
    max_distance, log_area = 1 / (1 + np.exp(-sums[:, 5])), np.log(areas_px)
    columns = probability, max_distance, scatter, peaks / _ELEVATION_SCALE, log_area
    return np.column_stack([*columns, is_cut, is_cut * log_area])


@kernel
def _accumulate_votes(maps: np.ndarray, offset_unit: float, votes: np.ndarray) -> None:
    """Add each pixel's probability bilinearly at its centroid. `votes` has a 1 px border."""
    _, height, width = maps.shape
    for y in range(height):
        for x in range(width):
            if maps[FOREGROUND, y, x] > _MIN_VOTING_LOGIT:
                probability = 1 / (1 + np.exp(-maps[FOREGROUND, y, x]))
                row = min(max(y + offset_unit * maps[OFFSET_Y, y, x], 0), height - 1) + 1
                column = min(max(x + offset_unit * maps[OFFSET_X, y, x], 0), width - 1) + 1
                i, j = int(row), int(column)
                lower_vote, fraction_x = probability * (row - i), column - j
                votes[i, j] += (probability - lower_vote) * (1 - fraction_x)
                votes[i, j + 1] += (probability - lower_vote) * fraction_x
                votes[i + 1, j] += lower_vote * (1 - fraction_x)
                votes[i + 1, j + 1] += lower_vote * fraction_x


@kernel(fastmath=True)
def _compute_elevation(
    logits: np.ndarray, votes: np.ndarray, compression: float, elevation: np.ndarray
) -> None:
    for y in range(len(logits)):
        for x in range(logits.shape[1]):
            if votes[y + 1, x + 1] > 1e-3:
                distance = 1 / (1 + np.exp(-max(logits[y, x], np.float32(-30))))
                value = (np.sqrt(votes[y + 1, x + 1]) / 4 + distance) / 2
                if compression:
                    value = np.log(1 + compression * value) / np.log(1 + compression)
                elevation[y + 1, x + 1] = min(value * _ELEVATION_SCALE, 65535)


@kernel(fastmath=True)
def _interpolate_row(plane: np.ndarray, row: float, columns: np.ndarray, out: np.ndarray) -> None:
    """Sample `plane` bilinearly at the fractional `row` and `columns`."""
    above, below, fraction_y = plane[int(row)], plane[int(row) + 1], row - int(row)
    for k in range(len(columns)):
        left = np.uint32(columns[k])
        right, fraction_x = np.uint32(left + 1), columns[k] - left
        top = above[left] + fraction_x * (above[right] - above[left])
        bottom = below[left] + fraction_x * (below[right] - below[left])
        out[k] = top + fraction_y * (bottom - top)


@kernel(fastmath=True)
def _assign_pixels(
    logits: np.ndarray,
    edge_logit: float,
    maps: np.ndarray,
    offset_unit: float,
    rows: np.ndarray,
    columns: np.ndarray,
    basins: np.ndarray,
    labels: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Label each foreground pixel with the basin that its offset points to.

    `sums` gets for each basin the pixel count; the sums of the probabilities, and of the votes'
    rows, columns and squared norms; and the max distance logit.
    """
    last_row, last_column = maps.shape[1] - 1, maps.shape[2] - 1
    indices, exponentials = np.empty(len(columns), np.uint32), np.empty(len(columns), np.float32)
    map_columns = np.empty_like(columns)
    offsets_y, offsets_x = np.empty_like(columns), np.empty_like(columns)
    # Short loops over a row's foreground pixels are much faster than one loop with a branch.
    for y in range(len(rows)):
        count = 0
        for x in range(len(columns)):
            indices[count] = x
            count += logits[y, x] > edge_logit
        for k in range(count):
            map_columns[k], exponentials[k] = columns[indices[k]], np.exp(-logits[y, indices[k]])
        _interpolate_row(maps[OFFSET_Y], rows[y], map_columns[:count], offsets_y)
        _interpolate_row(maps[OFFSET_X], rows[y], map_columns[:count], offsets_x)
        distances = maps[DISTANCE, np.uint32(rows[y] + 0.5)]
        for k in range(count):
            row = min(max(rows[y] + offset_unit * offsets_y[k], 0), last_row)
            column = min(max(map_columns[k] + offset_unit * offsets_x[k], 0), last_column)
            label = np.uint32(basins[np.uint32(row + 1.5), np.uint32(column + 1.5)])
            labels[y, indices[k]] = label
            sums[label, 0] += 1
            sums[label, 1] += 1 / (1 + exponentials[k])
            sums[label, 2] += row
            sums[label, 3] += column
            sums[label, 4] += row * row + column * column
            sums[label, 5] = max(sums[label, 5], distances[np.uint32(map_columns[k] + 0.5)])
