import numpy as np

from cellflow.stages import Column, Extractor


class Spread(Extractor):
    version = 1
    channel: str = "grey"

    def columns(self):
        return [Column(f"{region}_spread", "Brightest less darkest") for region in self.regions]

    def measure(self, patch, cells, survey):
        plane = patch.channel(self.channel)
        values = np.full((len(cells), len(self.regions)), np.nan)
        for column, region in enumerate(self.regions):
            masks = cells.region(region)
            for row in range(len(cells)):
                window, mask = masks[row]
                if mask.any():
                    values[row, column] = np.ptp(plane[window][mask])
        return values
