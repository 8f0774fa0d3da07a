"""The user's corrections, and how they are burnt into a tile of a finished map."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
import shapely
from rasterio.features import rasterize

from ..core.legend import Legend
from ..geo.aoi import Aoi, rasterise_geometry
from ..geo.grid import Grid
from ..geo.pixel_area import compute_pixel_hectares
from .class_raster import CODE_COUNT, ClassRaster, RasterBand

# In place of a legend index.
UNCORRECTED, NO_DATA = 254, 255


@dataclass(frozen=True)
class Correction(ABC):
    name: str

    @abstractmethod
    def read_indices(self, tile: Grid) -> np.ndarray:
        """Return each pixel's legend index, `NO_DATA` or `UNCORRECTED`."""


@dataclass(frozen=True)
class VectorCorrection(Correction):
    shapes: shapely.STRtree  # in the CRS of the map
    indices: np.ndarray

    def read_indices(self, tile: Grid) -> np.ndarray:
        result = np.full(tile.shape, UNCORRECTED, np.uint8)
        if (nearby := np.sort(self.shapes.query(tile.footprint))).size:
            pairs = zip(self.shapes.geometries[nearby], self.indices[nearby].tolist(), strict=True)
            rasterize(pairs, out=result, transform=tile.transform)
        return result


@dataclass(frozen=True)
class MaskCorrection(Correction):
    """One class, wherever a raster has a value other than 0."""

    band: RasterBand
    index: int

    def read_indices(self, tile: Grid) -> np.ndarray:
        return np.where(self.band.read_resampled(tile).filled(0) != 0, np.uint8(self.index), np.uint8(UNCORRECTED))


@dataclass(frozen=True)
class ClassRasterCorrection(Correction):
    raster: ClassRaster
    indices: np.ndarray  # of each class of the raster's own legend

    def read_indices(self, tile: Grid) -> np.ndarray:
        indices_by_code = np.full(CODE_COUNT, UNCORRECTED, np.uint8)
        indices_by_code[self.raster.area_table.legend.codes] = self.indices
        return indices_by_code.take(self.raster.read_codes(tile))


@dataclass(frozen=True)
class Corrections:
    legend: Legend  # the model's classes, and those that only a correction has
    model_indices: np.ndarray  # the index in `legend` of each class of the model
    items: list[Correction]
    aoi: Aoi | None

    def correct_tile(self, indices: np.ndarray, tile: Grid) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Apply the corrections in order to the model's class `indices`, which are `NO_DATA` where it has no class.

        Return the indices in `legend`, the mask of the corrected pixels, and the hectares that each correction covers
        and changes, as (corrections, 2). A correction also fills unmapped pixels, inside the AOI.
        """
        table = np.full(NO_DATA + 1, NO_DATA, np.uint8)
        table[: len(self.model_indices)] = self.model_indices
        result, is_corrected = table.take(indices), np.zeros(tile.shape, bool)
        hectares = np.zeros((len(self.items), 2))
        for item, item_hectares in zip(self.items, hectares, strict=True):
            new_indices = item.read_indices(tile)
            if (is_covered := new_indices != UNCORRECTED).any():
                if self.aoi:
                    is_covered &= (indices != NO_DATA) | rasterise_geometry(self.aoi.to_grid_crs(tile), tile)
                areas = compute_pixel_hectares(tile)
                item_hectares[:] = areas[is_covered].sum(), areas[is_covered & (new_indices != result)].sum()
                np.copyto(result, new_indices, where=is_covered)
                is_corrected |= is_covered
        return result, is_corrected, hectares
