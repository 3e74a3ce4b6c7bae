"""Parse exported GeoJSON strictly, and rasterize it with two independent implementations."""

import json

import numpy as np
import shapely
import tifffile

from cellflow import export_run
from cellflow.segment.given import polygons
from cellflow.segment.given.stage import rasterize_masks
from cellflow.stages import Patch


def load_features(path):
    def reject_constant(constant):
        raise AssertionError(f"{constant} is not JSON")

    document = json.loads(path.read_bytes(), parse_constant=reject_constant)
    assert document["type"] == "FeatureCollection"
    return document["features"]


def rasterize_with_shapely(geometries, shape):
    labels = np.zeros(shape, np.uint32)
    for number, geometry in enumerate(geometries, 1):
        assert geometry.is_valid and geometry.area, shapely.is_valid_reason(geometry)
        left, top, right, bottom = map(int, geometry.bounds)
        y, x = np.mgrid[top:bottom, left:right]
        inside = shapely.contains_xy(geometry, x + 0.5, y + 0.5)
        assert not labels[top:bottom, left:right][inside].any()
        labels[top:bottom, left:right][inside] = number
    return labels


def rasterize_with_cellflow(outlines, shape):
    rings = list(map(polygons.flatten_rings, outlines))
    return rasterize_masks(
        polygons.rasterize_outlines(rings, Patch.of(np.zeros(shape, np.uint8))), shape
    )


def assert_outlines_match_masks(run, directory):
    export_run(run.directory.root, "geojson", directory)
    export_run(run.directory.root, "masks", directory)
    for image, (_, record) in run.finished.items():
        features = load_features(directory / f"{image}.geojson")
        shapes = polygons.read_geojson((directory / f"{image}.geojson").read_bytes())
        ids = [feature["properties"]["measurements"]["cell_id"] for feature in features]
        assert ids == list(range(1, record.cell_count + 1))
        layers = {"nuclei": ("geometry", "outline")}
        if "cell" in record.regions:
            layers = {"nuclei": ("nucleusGeometry", "nucleus"), "cells": ("geometry", "outline")}
        for layer, (key, part) in layers.items():
            labels = tifffile.imread(directory / f"{image}.{layer}.tif")
            geometries = [shapely.geometry.shape(feature[key]) for feature in features]
            np.testing.assert_array_equal(rasterize_with_shapely(geometries, labels.shape), labels)
            outlines = [getattr(shape, part) for shape in shapes]
            np.testing.assert_array_equal(rasterize_with_cellflow(outlines, labels.shape), labels)
