"""`validation` and `assess` on a change map, compared with NumPy and with simulated landscapes."""

import json

import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
import rasterio
from scipy import ndimage
from synthetic import CRS, NORTH, WEST, write_raster

from gee_lulc import LulcError, assess, validation
from gee_lulc.analysis.change_map import ChangeMap, ChangeStrata
from gee_lulc.analysis.change_raster import CLASSES_TAG, build_transition_legend, encode_class_legend, encode_transition
from gee_lulc.analysis.class_raster import ClassRaster
from gee_lulc.evaluation.area_estimators import StratifiedSample
from gee_lulc.labels.legend_builder import build_legend

NAMES = np.array(["Field", "Forest", "<i>Urban", "Water"])
FIELD, FOREST, URBAN, WATER = range(4)
PIXEL_HECTARES = 0.01 / 0.9996**2


def write_change_map(path, before, after, is_flip=False, has_tag=True):
    legend = build_legend(range(4), [], dict(enumerate(NAMES.tolist())))[0]
    codes = np.select([before == after, is_flip], [0, 1], encode_transition(before, after, 4)).astype("uint16")
    is_present = np.isin(encode_transition(*np.indices((4, 4)), 4), codes)
    tags = {f"CLASS_{entry.code}": entry.name for entry in build_transition_legend(legend, is_present)}
    return write_raster(
        path, codes, nodata=65535, tags=tags | ({CLASSES_TAG: encode_class_legend(legend)} if has_tag else {})
    )


def locate_points(points):
    projected = points.to_crs(CRS).geometry
    return ((NORTH - projected.y) // 10).astype(int), ((projected.x - WEST) // 10).astype(int)


def write_labels(path, **layers):
    pixels, collection = locate_points(gpd.read_file(path)), json.loads(path.read_bytes())
    for field, layer in layers.items():
        for feature, label in zip(collection["features"], layer[pixels].tolist(), strict=True):
            feature["properties"][field] = label
    path.write_text(json.dumps(collection))
    return pixels


BEFORE = np.full((40, 40), FIELD)
BEFORE[:, 20:], BEFORE[30:, :10], BEFORE[:3] = FOREST, URBAN, WATER
MAPPED = BEFORE.copy()
MAPPED[10:20, 5:15], MAPPED[35:, :4], MAPPED[30:35, 30:], MAPPED[5:8, 30:] = URBAN, FIELD, FIELD, URBAN
IS_FLIP = np.indices((40, 40))[0] < 8
TRUE = np.where(IS_FLIP, BEFORE, MAPPED)
TRUE[10:20, 5:15], TRUE[11:22, 5:17], TRUE[:2] = FIELD, URBAN, URBAN  # the map lacks Water → Urban


@pytest.fixture
def change_path(tmp_path):
    return write_change_map(tmp_path / "change.tif", BEFORE, MAPPED, IS_FLIP)


def test_gain_loss_and_net_match_the_stratified_formula(change_path, tmp_path, monkeypatch):
    monkeypatch.setattr("gee_lulc.analysis.class_raster.TILE_SIZE", 21)  # a tile edge crosses the buffer
    rows = validation(change_path, points := tmp_path / "points.geojson", classes="<I>urban").rows
    is_gain, is_loss = (MAPPED == URBAN) & (BEFORE != URBAN) & ~IS_FLIP, (MAPPED != URBAN) & (BEFORE == URBAN)
    is_likely = ndimage.binary_dilation(is_gain | is_loss, np.ones((5, 5))) | (BEFORE != MAPPED)
    strata = np.select([is_gain, is_loss, is_likely], [1, 2, 3], 0)
    assert [row["name"] for row in rows] == ["Stable", "Gain", "Loss", "Likely omission"]
    assert [row["share"] for row in rows] == pytest.approx(np.bincount(strata.ravel()) / 1600, rel=1e-4)
    pixels = write_labels(points, before=NAMES[BEFORE], after=NAMES[TRUE])
    assert np.bincount(strata[pixels]).tolist() == [row["points"] for row in rows] and len(pixels[0]) == 500

    result = assess(change_path, points, output=tmp_path / "out")
    weights = (np.bincount(strata.ravel()) / np.bincount(strata[pixels]) * PIXEL_HECTARES)[strata[pixels]]
    differences = (TRUE == URBAN).astype(int) - (BEFORE == URBAN)
    change = pd.read_csv(tmp_path / "out/changes.csv").iloc[0]
    for name, layer in {"gain": differences > 0, "loss": differences < 0, "net": differences}.items():
        assert change[name] == pytest.approx(weights @ layer[pixels], abs=1e-3)
        assert change[f"{name}_interval_low"] < layer.sum() * PIXEL_HECTARES < change[f"{name}_interval_high"]
    assert change["mapped_net"] == pytest.approx(80 * PIXEL_HECTARES, rel=1e-4)
    assert [row["name"] for row in result.rows] == ["Stable", "Gain", "Loss"]
    assert result.rows[1]["consumers"] == pytest.approx(np.mean(differences[pixels][strata[pixels] == 1]))
    assert result.rows[1]["consumers_interval"][0] > 0.7  # the stable strata can hold no mapped gain
    assert "that the map lacks, which count too: Water → <i>Urban" in result.warnings[0]
    assert "<i>" not in result.report.read_text("utf-8")

    gpd.read_file(points).to_file(copy := tmp_path / "copy.gpkg")  # without the metadata
    changes = assess(change_path, copy, output=tmp_path / "out").record["changes"]
    assert changes[URBAN] == result.record["changes"][0] and sum(row["net"] for row in changes) == pytest.approx(0)
    group = assess(change_path, copy, output=tmp_path / "out", classes=["Field", "Forest"]).record["changes"][0]
    assert group["name"] == "Field + Forest" and group["gain"] == pytest.approx(change["loss"])


def test_map_without_change_is_sampled_and_has_upper_limits(tmp_path):
    change_path = write_change_map(tmp_path / "change.tif", BEFORE, BEFORE)
    result = validation(change_path, points := tmp_path / "points.geojson", size=100, classes="Water")
    assert [row["name"] for row in result.rows] == ["Stable"]
    write_labels(points, before=NAMES[BEFORE], after=NAMES[BEFORE])
    change = assess(change_path, points, output=tmp_path / "out").record["changes"][0]
    upper_limit = (1 - 0.025 ** (1 / 100)) * 1600 * PIXEL_HECTARES  # Clopper-Pearson, for 0 of 100
    assert change["net"] == 0 and change["net_interval"] == pytest.approx([-upper_limit, upper_limit], rel=2e-3)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_net_interval_exists_when_each_stratum_has_one_outcome():
    rng, strata = np.random.default_rng(0), np.arange(12).repeat(7)
    for areas in rng.random((20, 12)):
        sample = StratifiedSample(strata, strata, strata, 12, areas)
        estimate = sample.estimate_difference(strata % 4 == 0, strata % 4 == 1)
        assert estimate.interval[2, 0] < estimate.value[2] < estimate.interval[2, 1]


def test_transition_labels_of_version_0_1_are_assessed(tmp_path, monkeypatch):
    change_path = write_change_map(tmp_path / "change.tif", BEFORE, MAPPED, IS_FLIP, has_tag=False)
    (tmp_path / "gains.csv").write_text("\n".join(["name", *NAMES]))
    with monkeypatch.context() as patch:  # a stratum for each code, and the field `class`
        patch.setattr(ChangeMap, "from_raster", lambda *_: None)
        validation(change_path, points := tmp_path / "points.geojson", size=150, min_per_class=20)
    with rasterio.open(change_path) as dataset:
        labels = dataset.read(1).astype(object)
    labels[:3], labels[25:28, 20:], labels[30:35, 30:] = "water->Field", 99, "Forest → Field"
    write_labels(points, **{"class": labels})
    result = assess(change_path, points, output=tmp_path / "out")
    rows = {row["name"]: row for row in result.rows}
    assert {"No change", "Water → Field", "Other change"} <= set(rows) and "Low-confidence flip" not in rows
    assert rows["Forest → Field"]["code"] == 6 and rows["Forest → Field"]["consumers"] == 1
    assert rows["No change"]["pixels"] == (BEFORE == MAPPED).sum() + 30
    assert result.record["changes"][URBAN]["net"] == pytest.approx(80 * PIXEL_HECTARES, rel=1e-4)
    assert "They count as no change" in result.warnings[0] and "spare code" in result.warnings[1]


def test_invalid_change_input_raises_descriptive_error(change_path, tmp_path):
    points, class_path = tmp_path / "points.geojson", write_raster(tmp_path / "map.tif", BEFORE.astype("uint8"))
    for path, options, message in [
        (change_path, {"classes": "Forrest"}, "Did you mean 'Forest'"),
        (change_path, {"classes": 1}, "has no class 1"),
        (change_path, {"classes": NAMES.tolist()}, "every class"),
        (change_path, {"buffer": -1}, "buffer: -1"),
        (class_path, {"classes": "Forest"}, "not a change map"),
    ]:
        with pytest.raises(LulcError, match=message):
            validation(path, points, **options)
    assert [row["name"] for row in validation(change_path, points, size=9).rows] == [
        "No change",
        "Change",
        "Likely omission",
    ]
    for labels, message in [({"before": NAMES[BEFORE]}, "'after' is empty"), ({"after": TRUE}, "names, and no codes")]:
        write_labels(points, **labels)
        with pytest.raises(LulcError, match=message):
            assess(change_path, points, output=tmp_path / "out")


def make_landscape(rng, gain_fraction, loss_fraction, missed_fraction):
    """Return the classes before, truly after, and as mapped. The map misplaces edges, and misses whole patches."""
    urban, change, edge, missed = (
        ndimage.gaussian_filter(rng.normal(size=(300, 300)), sigma) for sigma in (12, 3, 1, 8)
    )
    before = np.where(urban > np.quantile(urban, 0.7), URBAN, FIELD)

    def find_changed_pixels(score):
        is_urban = before == URBAN
        gain_limit, loss_limit = (
            np.quantile(score[~is_urban], 1 - gain_fraction / 0.7),
            np.quantile(score[is_urban], loss_fraction / 0.3),
        )
        return np.where(is_urban, score < loss_limit, score > gain_limit)

    is_mapped = find_changed_pixels(change + 0.1 * edge) & (missed > np.quantile(missed, missed_fraction))
    return before, *(np.where(mask, URBAN - before, before) for mask in (find_changed_pixels(change), is_mapped))


@pytest.mark.parametrize(
    ("gain_fraction", "loss_fraction", "missed_fraction"),
    [(0.15, 0.05, 0.2), (0.03, 0.01, 0.6), (0.03, 0.01, 0.2), (0.005, 0.001, 0.2)],
)
def test_change_intervals_cover_the_true_areas(tmp_path, gain_fraction, loss_fraction, missed_fraction):
    rng = np.random.default_rng(0)
    before, true, mapped = make_landscape(rng, gain_fraction, loss_fraction, missed_fraction)
    change_path = write_change_map(tmp_path / "change.tif", before, mapped)
    rows = validation(change_path, tmp_path / "points.geojson", classes=NAMES[URBAN]).rows
    raster = ClassRaster(change_path)
    strata, differences = ChangeStrata(ChangeMap(raster), [URBAN], 2).read_codes(raster.grid), np.sign(true - before)
    populations, sizes = [differences[strata == row["code"]] for row in rows], [row["points"] for row in rows]
    indices, pixel_counts = np.arange(len(rows)).repeat(sizes), np.array(list(map(len, populations)))
    sample = StratifiedSample(indices, indices, indices, len(rows), pixel_counts, pixel_counts)
    estimates = []
    for _ in range(500):
        labels = np.concatenate([rng.choice(*pair, replace=False) for pair in zip(populations, sizes, strict=True)])
        estimates.append(sample.estimate_difference(labels > 0, labels < 0))
    expected = np.array([np.mean(differences > 0), np.mean(differences < 0), differences.mean()])
    values, errors, limits = (
        np.array([getattr(estimate, name) for estimate in estimates])
        for name in ("value", "standard_error", "interval")
    )
    coverage = np.mean((limits[..., 0] <= expected) & (expected <= limits[..., 1]), axis=0)
    normal_coverage = np.mean(abs(values - expected) <= 1.96 * errors, axis=0)
    print(
        f"\nIn percent: true {100 * expected.round(4)}, coverage {100 * coverage}, of ±1.96 SE {100 * normal_coverage}"
    )
    print(f"Median limits: {100 * np.median(limits, axis=0).round(4).ravel()}")
    assert (coverage >= 0.94).all() and (abs(values.mean(axis=0) - expected) < 4 * values.std(axis=0) / 500**0.5).all()
    assert np.mean(errors[:, 2] ** 2) == pytest.approx(values[:, 2].var(), rel=0.25)
    assert (
        np.ptp(limits, axis=2).mean(axis=0)[2] < 3.92 * values[:, 2].std() + 2 * 3.7 / sizes[0]
    )  # 3.7 / n: for 0 of n
