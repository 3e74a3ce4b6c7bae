"""A valid stage of each kind, and subclasses that each violate one named check."""

import os
import threading

import cv2
import numpy as np
from pydantic import ConfigDict, Field
from sklearn.base import BaseEstimator

from cellflow.readers.sources import ArraySource
from cellflow.stages import Cells, Column, Extractor, ImageError, Reader, Segmenter

FAULTY = []
CLOCK = [0.0]


def fails_check(check, message):
    def register_stage(stage):
        FAULTY.append((stage, check, message))
        return stage

    return register_stage


class MeanExtractor(Extractor):
    def columns(self):
        return [Column("mean", "The nucleus's mean")]

    def get_plane(self, patch):
        return patch.channel("grey")

    def reduce_pixels(self, pixels):
        return pixels.mean() if pixels.size else np.nan

    def measure(self, patch, cells, survey):
        plane, masks = self.get_plane(patch), cells.region(self.regions[-1])
        return np.array([[self.reduce_pixels(plane[window][mask])] for window, mask in masks])


@fails_check("parameters", "no annotation")
class AnnotatedVersion(MeanExtractor):
    version = "2"


@fails_check("parameters", "stored as JSON")
class LostParameter(MeanExtractor):
    seed: float = Field(default_factory=np.random.rand, exclude=True)


@fails_check("parameters", "unknown parameters")
class IgnoresUnknownParameters(MeanExtractor):
    model_config = ConfigDict(extra="ignore")


@fails_check("declared_columns", "for 12 cells and 2 columns")
class MissingColumn(MeanExtractor):
    def columns(self):
        return [*super().columns(), Column("more", "Never given")]


@fails_check("declared_columns", "cellflow reserves")
class ReservedName(MeanExtractor):
    def columns(self):
        return [Column("x", "Taken")]


@fails_check("empty_input", "faulty_stages.py, line")
class NeedsPixels(MeanExtractor):
    def reduce_pixels(self, pixels):
        return pixels.max()


@fails_check("one_pixel", "IndexError")
class NeedsTwoPixels(MeanExtractor):
    def reduce_pixels(self, pixels):
        return pixels[1] if pixels.size else np.nan


@fails_check("dtypes", "overflows")
class Overflows(MeanExtractor):
    def reduce_pixels(self, pixels):
        return super().reduce_pixels(pixels * pixels)


@fails_check("channels", "IndexError")
class NeedsColour(MeanExtractor):
    def get_plane(self, patch):
        return patch.pixels[..., 2]


@fails_check("deterministic", "second time")
class Noisy(MeanExtractor):
    def reduce_pixels(self, pixels):
        return np.random.default_rng().random()


@fails_check("unchanged_input", "pixels")
class WritesToPlane(MeanExtractor):
    def get_plane(self, patch):
        plane = patch.channel("grey")
        plane //= 2
        return plane


@fails_check("unchanged_input", "cells")
class WritesToMasks(MeanExtractor):
    def measure(self, patch, cells, survey):
        cells.region("nucleus").pixels[:] = 1
        return super().measure(patch, cells, survey)


@fails_check("survey", "JSON values")
class ArraySurvey(MeanExtractor):
    def survey(self, samples):
        return {"white": samples[0].pixels.max()}


@fails_check("worker", "another process")
class UsesStringHash(MeanExtractor):
    def reduce_pixels(self, pixels):
        return hash("mean") % 2**20


@fails_check("worker", "cannot be pickled")
class HoldsLock(MeanExtractor):
    def model_post_init(self, context):
        self.__dict__["lock"] = threading.Lock()


@fails_check("worker", "terminated the worker")
class Crashes(MeanExtractor):
    parent: int = Field(default_factory=os.getpid)

    def setup(self):
        if os.getpid() != self.parent:
            os._exit(1)


@fails_check("tiling", "another tile")
class NormalisesPerTile(MeanExtractor):
    def get_plane(self, patch):
        return patch.channel("grey") / patch.channel("grey").mean()


@fails_check("tiling", "halo_px")
class BlursWithoutHalo(MeanExtractor):
    def get_plane(self, patch):
        return cv2.blur(patch.channel("grey"), (15, 15))


@fails_check("speed", "16 times as long")
class WholeImagePerCell(MeanExtractor):
    def measure(self, patch, cells, survey):
        CLOCK[0] += 1e-8 * len(cells) * patch.pixels.size
        return super().measure(patch, cells, survey)


class ThresholdSegmenter(Segmenter):
    def halo_px(self, mpp, survey):
        return 24

    def get_threshold(self, grey, patch):
        return 0.6 * patch.appearance.full_scale

    def segment(self, patch, survey):
        grey = patch.channel("grey")
        dark = grey < self.get_threshold(grey, patch)
        return Cells.from_labels(nucleus=cv2.connectedComponents(dark.view(np.uint8))[1])


@fails_check("declared_regions", "regions() declares")
class UndeliveredRegion(ThresholdSegmenter):
    def regions(self):
        return "nucleus", "cell"


@fails_check("declared_regions", "outside the patch")
class ImageCoordinates(ThresholdSegmenter):
    def segment(self, patch, survey):
        return super().segment(patch, survey).shifted(30, 30)


@fails_check("declared_regions", "anchor")
class MisplacedAnchors(ThresholdSegmenter):
    def segment(self, patch, survey):
        cells = super().segment(patch, survey)
        return Cells(cells.anchors[::-1], cells.masks)


@fails_check("empty_input", "ValueError")
class NeedsStain(ThresholdSegmenter):
    def get_threshold(self, grey, patch):
        return grey[grey < grey.max()].max()


@fails_check("one_pixel", "error")
class ResizesToHalf(ThresholdSegmenter):
    def get_threshold(self, grey, patch):
        return cv2.resize(grey, (grey.shape[1] // 2, grey.shape[0] // 2)).mean()


@fails_check("dtypes", "full_scale")
class AssumesBytes(ThresholdSegmenter):
    def get_threshold(self, grey, patch):
        return 150


@fails_check("channels", "TypeError")
class NeedsPixelSize(ThresholdSegmenter):
    def get_threshold(self, grey, patch):
        return 300 * patch.mpp


@fails_check("deterministic", "second time")
class Jitters(ThresholdSegmenter):
    def get_threshold(self, grey, patch):
        return np.random.default_rng().uniform(140, 160, grey.shape)


@fails_check("unchanged_input", "pixels")
class Inverts(ThresholdSegmenter):
    def segment(self, patch, survey):
        np.invert(patch.pixels, out=patch.pixels)
        return super().segment(patch, survey)


@fails_check("survey", "stored as JSON")
class NumberedSurvey(ThresholdSegmenter):
    def survey(self, samples):
        return {0: 1}

    def segment(self, patch, survey):
        return super().segment(patch, survey).take(np.arange(survey.get(0, 0)))


@fails_check("worker", "another process")
class DependsOnProcessId(ThresholdSegmenter):
    parent: int = Field(default_factory=os.getpid)

    def get_threshold(self, grey, patch):
        return 150 if os.getpid() == self.parent else 100


@fails_check("tiling", "survey()")
class ThresholdsPerTile(ThresholdSegmenter):
    def get_threshold(self, grey, patch):
        return cv2.threshold(grey, 0, 255, cv2.THRESH_OTSU)[0]


@fails_check("speed", "times as long")
class Quadratic(ThresholdSegmenter):
    def segment(self, patch, survey):
        CLOCK[0] += 1e-12 * patch.pixels.size**2
        return super().segment(patch, survey)


class NpyReader(Reader):
    def load_array(self, path):
        return np.load(path)

    def scenes(self, path):
        return [self.open(path).info]

    def open(self, path, scene=""):
        try:
            return ArraySource(self.load_array(path))
        except (ValueError, EOFError) as error:
            raise ImageError(str(error)) from error


@fails_check("declared_info", "differently")
class WrongHeader(NpyReader):
    def scenes(self, path):
        return [ArraySource(np.zeros((5, 5))).info]


@fails_check("empty_input", "EOFError")
class UncaughtError(NpyReader):
    def open(self, path, scene=""):
        return ArraySource(self.load_array(path))


@fails_check("one_pixel", "read back changed")
class Squeezes(NpyReader):
    def load_array(self, path):
        return np.atleast_2d(np.load(path).squeeze())


@fails_check("dtypes", "uint16")
class Narrows(NpyReader):
    def load_array(self, path):
        return np.load(path).astype(np.uint8)


@fails_check("deterministic", "second time")
class Shuffles(NpyReader):
    def load_array(self, path):
        return np.random.default_rng().permutation(np.load(path))


@fails_check("unchanged_input", "its directory")
class LeavesIndex(NpyReader):
    def load_array(self, path):
        path.with_suffix(".index").touch()
        return np.load(path)


@fails_check("worker", "another process")
class ReadsOnlyInParent(NpyReader):
    parent: int = Field(default_factory=os.getpid)

    def load_array(self, path):
        return np.load(path) * (os.getpid() == self.parent)


class _Transposed(ArraySource):
    def read(self, top, left, height, width, level=0):
        return super().read(left, top, height, width)


@fails_check("tiling", "same window")
class SwapsAxes(NpyReader):
    def open(self, path, scene=""):
        return _Transposed(self.load_array(path))


class NearestCentroid(BaseEstimator):
    def fit(self, X, y):
        self.classes_ = np.unique(y)
        self.centres_ = np.array(
            [self.impute_rows(X[y == name]).mean(axis=0) for name in self.classes_]
        )
        return self

    def impute_rows(self, X):
        return np.nan_to_num(X)

    def predict_proba(self, X):
        similarity = 1 / (
            1e-3 + np.square(self.impute_rows(X)[:, None] - self.centres_).sum(axis=2)
        )
        return similarity / similarity.sum(axis=1, keepdims=True)


@fails_check("parameters", "clone")
class RewritesParameters(NearestCentroid):
    def __init__(self, sizes=(1, 2)):
        self.sizes = list(sizes)


@fails_check("declared_classes", "order of classes_")
class Misordered(NearestCentroid):
    def predict_proba(self, X):
        return np.roll(super().predict_proba(X), 1, axis=1)


@fails_check("empty_input", "no NaN")
class NeedsEveryValue(NearestCentroid):
    def impute_rows(self, X):
        return X


@fails_check("one_row", "shape")
class SqueezesRows(NearestCentroid):
    def predict_proba(self, X):
        return super().predict_proba(X).squeeze()


@fails_check("dtypes", "float64")
class ReadsRawBytes(NearestCentroid):
    def impute_rows(self, X):
        return np.nan_to_num(X.view(np.float32)[:, :4]).clip(-9, 9)


@fails_check("deterministic", "random_state")
class Unseeded(NearestCentroid):
    def fit(self, X, y):
        return super().fit(X + np.random.default_rng().random(X.shape), y)


@fails_check("unchanged_input", "modified X")
class MutatesInput(NearestCentroid):
    def fit(self, X, y):
        X -= X.mean(axis=0)
        return super().fit(X, y)


@fails_check("model_file", "cannot hold")
class KeepsSet(NearestCentroid):
    def fit(self, X, y):
        self.seen_ = set(y)
        return super().fit(X, y)


@fails_check("worker", "another process")
class KeepsGlobal(NearestCentroid):
    power = 1

    def fit(self, X, y):
        KeepsGlobal.power = 0
        return super().fit(X, y)

    def impute_rows(self, X):
        return np.nan_to_num(X) + 3 * self.power


@fails_check("tiling", "other rows")
class ScalesPerBatch(NearestCentroid):
    def predict_proba(self, X):
        return super().predict_proba(X - X.mean(axis=0))


@fails_check("speed", "times as long")
class ComparesAllRows(NearestCentroid):
    def predict_proba(self, X):
        CLOCK[0] += 1e-7 * len(X) ** 2
        return super().predict_proba(X)
