"""A compact boolean raster that can be resampled to any grid."""

from dataclasses import dataclass

import numpy as np

from ..geo.grid import Grid
from ..geo.resampling import get_pixel_mapping


@dataclass(frozen=True)
class PackedMask:
    """A boolean raster, stored as one bit per pixel."""

    grid: Grid
    bits: np.ndarray

    @classmethod
    def from_array(cls, grid: Grid, flags: np.ndarray) -> "PackedMask":
        return cls(grid, np.packbits(flags, axis=1))

    def resample(self, grid: Grid, outside_value: bool = False) -> np.ndarray:
        if (mapping := get_pixel_mapping(self.grid, grid)) is None:
            return np.full(grid.shape, outside_value)
        rows, columns = mapping.window.toslices()
        flags = mapping.resample_array(np.unpackbits(self.bits[rows], axis=1, count=columns.stop)[:, columns])
        if mapping.outside_mask is not None:
            flags[mapping.outside_mask] = outside_value
        return flags.view(bool)
