"""Class groups, merged labels, corrections and probabilities."""

import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
import rasterio
from sklearn.metrics import confusion_matrix
from synthetic import (
    BANDS,
    CRS,
    WEST,
    make_image,
    make_lonlat_box,
    make_polygons,
    make_project,
    make_square,
    make_true_map,
    read_output_files,
    read_values,
    write_raster,
)

import gee_lulc
from gee_lulc import LulcError
from gee_lulc.analysis.class_names import read_class_names
from gee_lulc.models.probabilities import align_percentages

PIXEL_HECTARES = 0.01 / 0.9996**2
CLASSES = [
    {"name": "water", "code": 1},
    {"name": "forest", "code": 2, "group": "Land"},
    {"name": "urban", "code": 3, "group": "land"},
]


def write_noisy_site(directory, seed=0):
    noise = np.random.default_rng(seed).normal(0, 900, (4, 60, 60))
    write_raster(directory / "image.tif", (make_image() + noise + 3000).clip(1).astype("uint16"), BANDS)
    make_polygons().to_file(directory / "polygons.gpkg")
    return directory


def write_shapes(path, shapes, **columns):
    gpd.GeoDataFrame(columns, geometry=shapes, crs=CRS).to_crs(4326).to_file(path)
    return path


@pytest.fixture(scope="module")
def grouped(tmp_path_factory):
    directory = write_noisy_site(tmp_path_factory.mktemp("groups"))
    shapes = [make_square(48, column, 6) for column in (0, 20, 40)]
    training = {"test_polygons": write_shapes(directory / "test.gpkg", shapes, name=["water", "forest", "urban"])}
    return gee_lulc.run(make_project(directory, classes=CLASSES, training=training, imagery={"offset": 0}))


def test_groups_have_accuracy_areas_and_a_map(grouped):
    accuracy, membership = grouped.accuracy, np.array([[1, 0], [0, 1], [0, 1]])
    assert accuracy["groups"].keys() == accuracy.keys() - {"groups", "independent"}
    assert accuracy["groups"]["matrix"] == (membership.T @ accuracy["matrix"] @ membership).tolist()
    low, high = accuracy["groups"]["overall_interval"]
    assert accuracy["overall"] < accuracy["groups"]["overall"] and low < accuracy["groups"]["overall"] < high
    groups = read_values(grouped.output / "groups.tif")[0]
    assert (groups == read_values(grouped.classification)[0].clip(1, 2)).all()
    assert read_class_names(grouped.output / "groups.tif") == {1: "water", 2: "Land"}
    assert pd.read_csv(grouped.output / "group_areas.csv").pixels.tolist() == np.bincount(groups.ravel())[1:].tolist()
    mapped = np.ravel([groups[48:54, column : column + 6] for column in (0, 20, 40)])
    assert accuracy["independent"]["groups"]["matrix"] == confusion_matrix(np.repeat([1, 2, 2], 36), mapped).tolist()
    assert "by group" in repr(grouped) and "Accuracy by group" in grouped.report.read_text("utf-8")


def test_zonal_and_change_report_both_levels(grouped, tmp_path):
    before = read_values(grouped.classification)[0]
    zones = write_shapes(tmp_path / "zones.gpkg", [make_square(0, 10, 30)])
    rows = gee_lulc.zonal(grouped.classification, zones, tmp_path / "zones.csv").table.set_index("name")
    assert (
        rows.group_share["forest"] == rows.group_share["urban"] == pytest.approx((before[:30, 10:40] > 1).mean(), 1e-4)
    )
    after = write_raster(tmp_path / "after.tif", make_true_map().astype("uint8"))
    gee_lulc.change(grouped.classification, after, output=tmp_path / "change")
    land = pd.read_csv(tmp_path / "change/group_gains.csv").set_index("name").loc["Land"]
    assert land.gain == pytest.approx(((before == 1) & (make_true_map() > 1)).sum() * PIXEL_HECTARES, 1e-4)
    sizes = [
        gee_lulc.validation(tmp_path / "change/change.tif", tmp_path / f"{index}.geojson", classes=names).rows
        for index, names in enumerate(("land", ["forest", "urban"]))
    ]
    assert sizes[0] == sizes[1]


def test_assessment_of_groups_equals_that_of_the_group_map(grouped, tmp_path):
    gee_lulc.validation(grouped.classification, tmp_path / "points.geojson", size=150)
    points = gpd.read_file(tmp_path / "points.geojson").to_crs(CRS)
    stripes = ((points.geometry.x - WEST) // 200).astype(int)
    records = [
        gee_lulc.assess(
            grouped.output / name, points.assign(**{"class": np.take(labels, stripes)}), output=tmp_path / "out"
        ).record
        for name, labels in (
            ("classification.tif", ["water", "forest", "urban"]),
            ("groups.tif", ["water", "Land", "Land"]),
        )
    ]
    for key in ("hectares", "producers", "consumers"):  # of the two variances, only Stehman's has a population factor
        assert [row[key] for row in records[0]["groups"]["classes"]] == pytest.approx(
            [row[key] for row in records[1]["classes"]],
            1e-4,  # the points hold rounded stratum areas
        )


def test_merged_labels_train_as_one_class(site):
    result = gee_lulc.run(make_project(site, classes=[{"name": "Land", "merge": ["Forest", "urban", "rock"]}]))
    assert result.table.index.tolist() == ["water", "Land"] and "has rock, which no polygon has" in repr(result)
    assert (read_values(result.classification)[0] == make_true_map().clip(1, 2)).all()
    make_polygons([1, 2, 3]).to_file(site / "codes.gpkg")
    result = gee_lulc.run(
        make_project(site, labels="codes.gpkg", output=site / "codes", classes=[{"name": "Land", "merge": [2, "3"]}])
    )
    assert result.table.pixels.to_dict() == {"1": 1200, "Land": 2400} and "no polygon has" not in repr(result)
    with pytest.raises(LulcError, match="merged into two classes"):
        gee_lulc.run(make_project(site, classes=[{"name": name, "merge": "urban"} for name in "ab"]))


def test_corrections_change_the_map_in_order_and_never_the_accuracy(site):
    image = make_image()
    image[:, 20:24, 30:34] = 0
    write_raster(site / "image.tif", image, BANDS, nodata=0)
    settings = {"classes": [*CLASSES, {"name": "Airport", "code": 300}], "outputs": {"probabilities": True}}
    settings["training"] = {"test_polygons": write_shapes(site / "test.gpkg", [make_square(20, 34)], name=["forest"])}
    plain = gee_lulc.run(make_project(site, output=site / "plain", **settings))
    mask = np.zeros((30, 30), "uint8")
    mask[-2:] = 1
    corrections = [
        {"source": write_shapes(site / "lake.geojson", [make_square(18, 28, 10)], name=["Aasee"]), "Class": "Water"},
        {
            "source": write_shapes(
                site / "mixed.shp", [make_square(18, 28, 2), make_square(0, 0, 3)], type=["Airport", "URBAN"]
            )
        },
        {"source": write_raster(site / "mask.tif", mask, metres=20), "class": "nodata"},
    ]
    result = gee_lulc.run(make_project(site, corrections=corrections, **settings))

    expected = make_true_map().copy()
    expected[18:28, 28:38], expected[18:20, 28:30], expected[:3, :3], expected[-4:] = 1, 300, 3, 65535
    assert (read_values(result.classification)[0] == expected).all()
    assert result.accuracy == plain.accuracy and result.accuracy["independent"]["overall"] == 1
    assert result.table.pixels.tolist() == [(expected == code).sum() for code in (1, 2, 3, 300)]
    changed = [entry["changed_hectares"] / PIXEL_HECTARES for entry in result.record["corrections"]]
    assert changed == pytest.approx([100, 13, 240], abs=0.05) and "Hectares changed" in result.report.read_text("utf-8")
    confidence, percentages = (read_values(result.output / f"{name}.tif") for name in ("confidence", "probabilities"))
    assert (confidence == 100).sum() == 109 and ((confidence[0] == 255) == (expected == 65535)).all()
    assert (np.array([1, 2, 3, 300])[percentages.argmax(axis=0)] == expected)[:-4].all()
    assert (percentages[:, -4:] == 255).all() and (percentages[:, 22, 32] == [100, 0, 0, 0]).all()

    assert gee_lulc.run(make_project(site, corrections=corrections, **settings)).reused
    write_shapes(site / "lake.geojson", [make_square(500, 28, 10)])
    assert "lake.geojson covers no pixel" in repr(gee_lulc.run(make_project(site, corrections=corrections, **settings)))


def test_correction_stays_inside_the_aoi_and_takes_a_class_raster(site):
    aoi = write_shapes(site / "aoi.gpkg", [make_square(0, 0, 60).difference(make_square(0, 50, 10))])
    raster = write_raster(site / "known.tif", np.full((20, 60), 7, "uint8"), tags={"CLASS_7": "Water"})
    result = gee_lulc.run(make_project(site, aoi=aoi, classes=CLASSES, corrections=[{"source": raster}]))
    with rasterio.open(result.classification) as file:
        assert [value[0] for value in file.sample(make_square(row, 55).centroid.coords[0] for row in (2, 12, 22))] == [
            255,
            1,
            3,
        ]


@pytest.mark.parametrize(
    ("correction", "message"),
    [
        ({"class": "Watr"}, "lake.gpkg has the class 'Watr'.*Did you mean 'water'"),
        ({"class": 9}, "has the class 9"),
        ({"source": "missing.gpkg"}, "missing.gpkg: no such file"),
        ({"class": "NoData"}, "masks the whole map"),
        ({"source": "mask.tif"}, "mask.tif is a mask"),
    ],
)
def test_bad_correction_is_explained(site, correction, message, monkeypatch):
    monkeypatch.chdir(write_raster(site / "mask.tif", np.eye(60, dtype="uint8"), nodata=0).parent)
    source = write_shapes(site / "lake.gpkg", [make_square(-5, -5, 70)])
    with pytest.raises(LulcError, match=message):
        gee_lulc.run(make_project(site, corrections=[{"source": source} | correction]))
    assert not read_output_files(site / "out")


def test_series_takes_corrections_and_groups(site):
    periods = [{"name": name, "source": site / "image.tif"} for name in "ab"]
    corrections = [{"source": write_shapes(site / "airport.gpkg", [make_square(0, 0, 3)]), "class": "Airport"}]
    classes = [*CLASSES, {"name": "Airport", "group": "Land"}]
    result = gee_lulc.series(
        make_project(site, periods=periods, corrections=corrections, classes=classes, aoi=make_lonlat_box())
    )
    for name, expected in (
        ("series", [1191, 1200, 1200, 9]),
        ("common_areas", [1191, 1200, 1200, 9]),
        ("group_series", [1191, 2409]),
    ):
        np.testing.assert_allclose(
            pd.read_csv(result.output / f"{name}.csv").hectares / PIXEL_HECTARES, expected * 2, 1e-3
        )


@pytest.mark.parametrize("model", [{"kind": "auto"}, {"kind": "rf", "majority": 5, "min_mapping_unit": 0.05}])
def test_probabilities_agree_with_the_delivered_map(tmp_path, model):
    settings = {
        "model": model,
        "outputs": {"probabilities": True},
        "imagery": {"offset": 0},
        "compute": {"tile_size": 64},
    }
    result = gee_lulc.run(make_project(write_noisy_site(tmp_path), **settings))
    with rasterio.open(result.output / "probabilities.tif") as file:
        assert file.descriptions == ("water", "forest", "urban")
        percentages = file.read()
    assert (percentages.argmax(axis=0) + 1 == read_values(result.classification)[0]).all()
    assert (np.abs(percentages.sum(axis=0, dtype=int) - 100) <= 1).all() and len(np.unique(percentages)) > 10
    probabilities = result.model.predict_image(read_values(result.composite), probabilities=True)
    np.testing.assert_allclose(probabilities, percentages / percentages.sum(axis=0), 1e-6)


def test_alignment_changes_only_the_pixels_that_disagree():
    rng = np.random.default_rng(0)
    original = rng.multinomial(100, rng.dirichlet(np.ones(5) / 3, (40, 40))).transpose(2, 0, 1).astype("uint8")
    indices = rng.integers(5, size=(40, 40))
    aligned, is_own = align_percentages(original.copy(), indices), np.arange(5)[:, None, None] == indices

    def is_strictly_top(values):
        return (values * is_own).sum(axis=0) > (values * ~is_own).max(axis=0)

    assert is_strictly_top(aligned).all() and (aligned.sum(axis=0) == 100).all()
    assert (aligned == original)[:, is_strictly_top(original)].all()
