"""A stub of the `isyntax` library, for which no sample file is available."""

import numpy as np

from support.images import draw_nuclei


class ISyntax:
    level_dimensions = (300, 200), (150, 100)
    mpp_x = mpp_y = 0.25

    @classmethod
    def open(cls, path):
        return cls()

    def read_region(self, x, y, width, height, level):
        rgba = np.dstack([draw_nuclei(200, 300), np.full((200, 300), 255, np.uint8)])
        return rgba[:: 2**level, :: 2**level][y : y + height, x : x + width]
