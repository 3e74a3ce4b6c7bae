"""Synthetic Pap smears."""

import cv2
import numpy as np

BACKGROUND = np.array([235, 238, 240])
CYTOPLASM, NUCLEUS = np.array([0.45, 0.25, 0.2]), np.array([0.8, 0.9, 0.55])


class Smear:
    """A synthetic Pap smear, with all sizes in micrometres."""

    def __init__(self, height, width, mpp=0.4):
        self.mpp, self.shape = mpp, (round(height / mpp), round(width / mpp))
        self.density = np.zeros((*self.shape, 3), np.float32)
        self.nuclei, self.cells = [], []

    def _draw_ellipse(self, y, x, diameter, stretch=1.0, angle=0.0):
        axes = diameter * stretch / self.mpp, diameter / stretch / self.mpp
        ellipse = (x / self.mpp, y / self.mpp), axes, angle
        return cv2.ellipse(np.zeros(self.shape, np.uint8), ellipse, 1, -1).view(bool)

    def add_cell(self, y, x, diameter=45, nucleus=8, shift=2):
        angle = 50.0 * len(self.cells)
        self.cells.append(self._draw_ellipse(y, x, diameter, 1.08, angle))
        self.nuclei.append(self._draw_ellipse(y + shift, x, nucleus, 1.1, angle + 30))
        self.density[self.cells[-1]] += CYTOPLASM
        self.density[self.nuclei[-1]] += NUCLEUS
        return self

    def add_neutrophil(self, y, x):
        self.density[self._draw_ellipse(y, x, 9)] += 0.5 * CYTOPLASM
        for down, right in ((-2, 0), (1, 2), (1.5, -1.8)):
            self.density[self._draw_ellipse(y + down, x + right, 3.4)] += 1.3 * NUCLEUS
        return self

    def render(self):
        light = cv2.GaussianBlur(BACKGROUND * np.exp(-self.density), None, 0.3 / self.mpp)
        noise = np.random.default_rng(0).normal(0, 1.5, light.shape)
        return (light + noise).clip(0, 255).astype(np.uint8)
