"""Synthetic smears with their class masks."""

import cv2
import numpy as np

BACKGROUND, RED_CELL, PALLOR = (240, 235, 230), (215, 160, 160), (232, 215, 210)
CYTOPLASM, CHROMATIN = (205, 190, 225), (95, 45, 150)
ROUND = 0.85, [(0.05, 0, 0.58)]
LOBED = 0.95, [(-0.45, -0.2, 0.27), (0.4, -0.3, 0.27), (0.05, 0.45, 0.27)]
SMALL = 0.62, [(0, 0, 0.52)]


class Smear:
    """Positions are (y, x) in pixels. Sizes are in red cell diameters."""

    def __init__(self, shape, diameter_px=32, seed=0):
        self.diameter_px, self.random = diameter_px, np.random.default_rng(seed)
        self.colours = np.full((*shape, 3), BACKGROUND, np.uint8)
        self.parts = np.zeros(shape, np.uint8)

    def add_disc(self, position, radius, colour, part=0):
        centre, radius_px = (
            (round(position[1]), round(position[0])),
            round(radius * self.diameter_px),
        )
        cv2.circle(self.colours, centre, radius_px, colour, cv2.FILLED)
        cv2.circle(self.parts, centre, radius_px, part, cv2.FILLED)
        return self

    def add_red_cells(self, colour=RED_CELL):
        step = 1.45 * self.diameter_px
        for y in np.arange(step / 2, self.parts.shape[0], step):
            for x in np.arange(step / 2, self.parts.shape[1], step):
                position = (y, x) + self.random.uniform(-0.15, 0.15, 2) * step
                self.add_disc(position, 0.5, colour).add_disc(position, 0.17, PALLOR)
        return self

    def add_leukocyte(self, position, kind=ROUND):
        radius, lobes = kind
        self.add_disc(position, radius, CYTOPLASM, 1)
        for *offset, size in lobes:
            self.add_disc(
                np.add(position, np.multiply(offset, self.diameter_px)), size, CHROMATIN, 2
            )
        return self

    def add_platelets(self, count):
        for position in self.random.uniform(0, self.parts.shape, (count, 2)):
            self.add_disc(position, 0.16, CHROMATIN)
        return self

    def render_rgb(self, noise=2):
        blurred = cv2.GaussianBlur(self.colours, (0, 0), self.diameter_px / 50)
        return (blurred + self.random.normal(0, noise, blurred.shape)).clip(0, 255).astype(np.uint8)


def draw_field(diameter_px=32, seed=0):
    """A round and a lobed leukocyte among red cells and platelets."""
    d = diameter_px
    smear = Smear((8 * d, 10 * d), d, seed).add_red_cells().add_platelets(6)
    return smear.add_leukocyte((2.5 * d, 3 * d)).add_leukocyte((5 * d, 7 * d), LOBED)


def compute_dice(actual, truth):
    return 2 * np.sum(actual & truth) / (actual.sum() + truth.sum())
