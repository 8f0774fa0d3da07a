"""Bands, spectral indices and neighbourhood statistics: the pixel model's features, shared by both engines."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ..core.bands import TEMPORAL, Bands, BandSpec, format_period_name, get_band_names
from ..core.layer import Layer

# Each is (a − b) / (a + b), where a and b are sums of the reflectances of the bands with these roles.
INDICES = {
    "NDVI": (("nir",), ("red",)),
    "NDWI": (("green",), ("nir",)),
    "MNDWI": (("green",), ("swir16",)),
    "NDBI": (("swir16",), ("nir",)),
    "BSI": (("swir16", "red"), ("nir", "blue")),
    "NDRE": (("nir08",), ("rededge071",)),
    "NDTI": (("swir16",), ("swir22",)),
    "NGRDI": (("green",), ("red",)),
    "NGBDI": (("green",), ("blue",)),
}
TEXTURE_ROLES = ("blue", "red", "nir", "swir16", "ndvi")
PERCENTILES = (10, 50, 90)  # over the periods of the temporal layer
CONTEXT_RADIUS = 2  # of the square neighbourhood, in pixels
MIN_REFLECTANCE = 1e-4  # lower bound on reflectance in spectral indices, which prevents division by zero


@dataclass(frozen=True)
class FeatureSet:
    """In order: the stored bands, spectral indices, category indicators, percentiles of each time series, and
    neighbourhood means and deviations.

    Neighbourhood statistics exclude no-data pixels, so pixels adjacent to a gap remain valid. The bands of layers have
    none, and keep their gaps as NaN.
    """

    bands: Bands
    kinds: tuple[str, ...] = ()  # "indices", "context"

    @cached_property
    def indices(self) -> dict[BandSpec, list[list[int]]]:
        """Each spectral index computable from `bands`, per period, mapped to the band indices of its two sums."""
        available = {}
        for period in dict.fromkeys(band.period for band in self.bands) if "indices" in self.kinds else ():
            bands = {
                index: band
                for index, band in enumerate(self.bands)
                if band.period == period and band.layer in ("", TEMPORAL)
            }
            by_role, layer = (
                {band.role: index for index, band in bands.items()},
                max((band.layer for band in bands.values()), default=""),
            )
            for name, operands in INDICES.items():
                spec = BandSpec(format_period_name(name, period), name.lower(), period=period, layer=layer)
                if spec.name not in get_band_names(self.bands) and by_role.keys() >= {*operands[0], *operands[1]}:
                    available[spec] = [[by_role[role] for role in roles] for roles in operands]
        return available

    @cached_property
    def indicators(self) -> dict[BandSpec, tuple[int, int]]:
        """A feature of 0 or 1 for each code of each categorical band, mapped to the band's index and that code."""
        return {
            BandSpec(f"{band.name} = {code}", layer=band.layer): (index, code)
            for index, band in enumerate(self.bands)
            for code in band.categories
        }

    @cached_property
    def series(self) -> dict[BandSpec, list[int]]:
        """Each band and index of the temporal layer, mapped to the index of its feature in each period."""
        series: dict[BandSpec, list[int]] = {}
        for index, spec in enumerate((*self.bands, *self.indices)):
            if spec.layer == TEMPORAL:
                series.setdefault(replace(spec, name=spec.base_name, period=""), []).append(index)
        return series

    @cached_property
    def spectral_specs(self) -> Bands:
        """The features that need no neighbourhood."""
        percentiles = (replace(spec, name=f"{spec.name} p{rank}") for rank in PERCENTILES for spec in self.series)
        return (*self.bands, *self.indices, *self.indicators, *percentiles)

    @property
    def layer_names(self) -> list[str]:
        return list(dict.fromkeys(band.layer for band in self.bands if band.layer))

    def select_layers(self, names: Collection[str]) -> "FeatureSet":
        """Return the features without the bands of all other layers."""
        return replace(self, bands=tuple(band for band in self.bands if not band.layer or band.layer in names))

    def get_columns(self, subset: "FeatureSet") -> np.ndarray:
        """Return the index of each feature of `subset`, which is a result of `select_layers`."""
        names = set(subset.names)
        return np.flatnonzero([name in names for name in self.names])

    @cached_property
    def averaged_indices(self) -> list[int]:
        """Indices of the features that have a neighbourhood mean."""
        is_averaged = [
            not spec.layer and (spec in self.bands or spec.role in TEXTURE_ROLES) for spec in self.spectral_specs
        ]
        return np.flatnonzero(is_averaged).tolist() if self.radius else []

    @cached_property
    def textured_indices(self) -> list[int]:
        """The subset of `averaged_indices` that also has a neighbourhood standard deviation."""
        indices = [index for index in self.averaged_indices if self.spectral_specs[index].role in TEXTURE_ROLES]
        return indices or self.averaged_indices[:4]

    @cached_property
    def specs(self) -> Bands:
        """Every feature, with its units."""
        spectral = self.spectral_specs
        means = (replace(spectral[index], name=f"{spectral[index].name} mean") for index in self.averaged_indices)
        textures = (
            replace(spectral[index], name=f"{spectral[index].name} texture", offset=0.0)
            for index in self.textured_indices
        )
        return (*spectral, *means, *textures)

    @property
    def names(self) -> list[str]:
        return get_band_names(self.specs)

    @property
    def radius(self) -> int:
        return CONTEXT_RADIUS if "context" in self.kinds else 0

    @property
    def stage_sizes(self) -> list[int]:
        """The distinct cumulative feature counts: bands, bands and spectral indices, then all features."""
        return list(dict.fromkeys([len(self.bands), len(self.spectral_specs), len(self.names)]))

    def drop_context(self) -> "FeatureSet":
        return replace(self, kinds=tuple(kind for kind in self.kinds if kind != "context"))

    def describe_features(self, feature_count: int) -> str:
        """Return the names of the groups that the first `feature_count` features span, such as "bands and indices"."""
        group_names = ["bands", *self.layer_names] + ["indices"] * (
            bool(self.indices) and feature_count > len(self.bands)
        )
        return " and ".join(
            [", ".join(group_names), "neighbourhood"] if feature_count > len(self.spectral_specs) else group_names
        )

    def compute_features(self, image: np.ndarray, valid: np.ndarray) -> np.ndarray:
        """Return (features, rows, columns) for `image`, shape (bands, rows, columns), cropped by `radius` pixels.

        The order of floating-point operations is independent of the tile boundaries, so tiled results are identical.
        """
        if len(self.specs) == len(self.bands):
            return np.where(valid, image, 0) if image.dtype.kind == "f" and not valid.all() else image
        margin, spectral_count = self.radius, len(self.spectral_specs)
        interior = (slice(margin, valid.shape[0] - margin), slice(margin, valid.shape[1] - margin))
        stack = np.empty((len(self.specs), *valid[interior].shape), np.float32)
        self._write_spectral_features(image[:, *interior], valid[interior], stack[:spectral_count])
        if margin:
            # Only the composite's own features have a neighbourhood, and so need the margin.
            own_features, columns = self._own_features
            padded = np.empty((len(columns), *valid.shape), np.float32)
            own_features._write_spectral_features(image[columns[: len(own_features.bands)]], valid, padded)
            layers = dict(zip(columns.tolist(), padded, strict=True))
            neighbour_counts = np.maximum(_compute_box_sums(valid.astype(np.float32)), 1)
            means = dict(zip(self.averaged_indices, stack[spectral_count:], strict=False))
            for index, mean in means.items():
                np.divide(_compute_box_sums(layers[index]), neighbour_counts, out=mean)
            for index, standard_deviation in zip(
                self.textured_indices, stack[spectral_count + len(means) :], strict=True
            ):
                variance = _compute_box_sums(layers[index] ** 2) / neighbour_counts - means[index] ** 2
                np.sqrt(np.maximum(variance, 0), out=standard_deviation)
        return stack

    @cached_property
    def _own_features(self) -> tuple["FeatureSet", np.ndarray]:
        features = self.select_layers(()).drop_context()
        return features, self.get_columns(features)

    @cached_property
    def _index_arrays(self) -> tuple[np.ndarray, np.ndarray]:
        """The `operands` and `units` of `write_indices`."""
        operands = [[[*terms, -1][:2] for terms in sums] for sums in self.indices.values()]
        return np.array(operands), np.array([(band.scale, band.offset) for band in self.bands], np.float32)

    def _write_spectral_features(self, image: np.ndarray, valid: np.ndarray, stack: np.ndarray) -> None:
        """Write the features that need no neighbourhood to `stack`, with 0 for an invalid pixel."""
        from . import kernels  # Numba is slow to import

        bands, is_all_valid = stack[: len(self.bands)], valid.all()
        bands[:] = image
        if not is_all_valid:
            bands[:, ~valid] = 0
        if self.indices:
            kernels.write_indices(stack.reshape(len(stack), -1), *self._index_arrays, np.float32(MIN_REFLECTANCE))
            if not is_all_valid:
                stack[len(bands) : len(bands) + len(self.indices), ~valid] = 0
        start = len(bands) + len(self.indices)
        for target, (index, code) in zip(stack[start:], self.indicators.values(), strict=False):
            target[:] = bands[index] == code
        if self.series:
            kernels.write_percentiles(
                stack, np.array(list(self.series.values())), PERCENTILES, start + len(self.indicators)
            )

    def compute_ndvi_series(self, values: np.ndarray) -> tuple[list[str], np.ndarray]:
        """Return the periods or seasons that have an NDVI, and its values for `values`, shape (pixels, features)."""
        features = FeatureSet(self.bands, ("indices",))
        columns = {
            spec.period: index for index, spec in enumerate(features.specs) if spec.role == "ndvi" and spec.period
        }
        bands = values[:, : len(self.bands)].T[:, None]
        stack = features.compute_features(bands, np.ones(bands.shape[1:], bool)) if columns and len(values) else None
        return list(columns), np.empty((0, len(columns))) if stack is None else stack[list(columns.values()), 0].T

    def sample_layer(self, layer: Layer, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Return float32 (pixels, features), with a row of NaN for each invalid pixel."""
        size, values = 2 * self.radius + 1, np.empty((len(rows), len(self.specs)), np.float32)
        for indices, patches, valid in layer.read_patches(rows, columns, size, self.bands):
            # Stacked vertically, the patches form one image, in which every `size`th row is a patch's centre.
            stack = self.compute_features(patches.reshape(len(patches), -1, size), valid.reshape(-1, size))
            values[indices] = np.where(valid[:, self.radius, self.radius, None], stack[:, ::size, 0].T, np.nan)
        return values

    def mix_neighbourhood_features(
        self, base_features: np.ndarray, other_features: np.ndarray, mix_fraction: np.ndarray
    ) -> np.ndarray:
        """Return `base_features`, shape (pixel_count, feature_count), with mixed neighbourhood statistics.

        Means and standard deviations are recomputed as if `mix_fraction` (0 to 1) of each window came from
        `other_features`.
        """
        mean_start, texture_start = len(self.spectral_specs), len(self.spectral_specs) + len(self.averaged_indices)
        mean_columns = [mean_start + self.averaged_indices.index(index) for index in self.textured_indices]
        result, mix_fraction = base_features.copy(), mix_fraction[:, None]
        result[:, mean_start:texture_start] += (
            mix_fraction * (other_features - base_features)[:, mean_start:texture_start]
        )
        within_variance = (1 - mix_fraction) * base_features[:, texture_start:] ** 2 + mix_fraction * other_features[
            :, texture_start:
        ] ** 2
        result[:, texture_start:] = np.sqrt(
            within_variance + mix_fraction * (1 - mix_fraction) * (other_features - base_features)[:, mean_columns] ** 2
        )
        return result


def _compute_box_sums(layer: np.ndarray) -> np.ndarray:
    """Return the sum over each square window of radius `CONTEXT_RADIUS` that lies inside `layer`."""
    for _ in range(2):
        length = len(layer) - 2 * CONTEXT_RADIUS
        total = layer[:length] + layer[1 : length + 1]
        for shift in range(2, 2 * CONTEXT_RADIUS + 1):
            total += layer[shift : shift + length]
        layer = total.T
    return layer
