"""Reading training polygons from common formats, sampling their pixels and splitting the samples."""

import json
import zipfile

import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
import shapely
from affine import Affine
from hypothesis import given
from hypothesis import strategies as st
from synthetic import CRS, NORTH, SIZE, SPECTRA, WEST, make_polygons, make_project, make_square

import gee_lulc
from gee_lulc import LulcError
from gee_lulc.config.labels import TrainingSettings
from gee_lulc.core.samples import Fold, SampleTable
from gee_lulc.geo.grid import Grid
from gee_lulc.labels.sampling import Sampler
from gee_lulc.labels.splitting import apply_spatial_buffer, make_group_folds, split_samples
from gee_lulc.workflows.project_inputs import read_polygons

GRID = Grid(CRS, Affine(10, 0, WEST, 0, -10, NORTH), SIZE, SIZE)


def read_test_polygons(directory, labels, shapes=None, **settings):
    shapes = shapes or [make_square(5 * index, 0) for index in range(len(labels))]
    features = [
        {
            "type": "Feature",
            "properties": label if isinstance(label, dict) else {"class": label},
            "geometry": None if shape is None else shape.__geo_interface__,
        }
        for label, shape in zip(labels, shapes, strict=True)
    ]
    content = {"type": "FeatureCollection", "crs": {"type": "name", "properties": {"name": CRS}}, "features": features}
    (directory / "a.geojson").write_text(json.dumps(content))
    return read_polygons(make_project(directory, labels="a.geojson", **settings))


def sample_polygons(polygons, points_per_class=1000, is_cloudy=lambda rows, cols: rows < 0):
    sampler = Sampler(polygons, GRID, None, points_per_class, seed=0)
    return sampler, sampler.draw_samples(
        lambda rows, cols: np.where(is_cloudy(rows, cols), np.nan, rows * SIZE + cols)[:, None]
    )


def get_legend_entries(polygons):
    return [(map_class.code, map_class.name) for map_class in polygons.legend]


def write_zipped_shapefile(table, path):
    table.to_file(path.with_name("inner.shp"))
    with zipfile.ZipFile(path, "w") as archive:
        for member in path.parent.glob("inner.*"):
            archive.write(member, f"folder/{member.name}")
            archive.writestr(f"__MACOSX/folder/._{member.name}", "junk")


def write_kml(table, path):
    table.rename(columns={"class": "Name"}).to_crs(4326).to_file(path, driver="LIBKML")


def write_layers(table, path):
    for name, layer in table.groupby("class", sort=False):
        layer[["geometry"]].to_file(path, layer=f"cls_{name}_samples")


def write_files(table, path):
    path.mkdir()
    for crs, (name, layer) in zip([4326, 3857, CRS], table.groupby("class"), strict=True):
        layer[["geometry"]].assign(id=range(len(layer))).to_crs(crs).to_file(path / f"{name}.shp")


def write_files_with_another_field(table, path):
    path.mkdir()
    for name, layer in table.groupby("class"):
        layer[["geometry"]].assign(drawn_by=["north team", "south team"] * 3).to_file(path / f"{name}.geojson")


def write_batches(table, path):
    path.mkdir()
    for start in range(2):
        table[start::2].rename(columns={"class": "type"}).to_file(path / f"{('spring', 'autumn')[start]}.geojson")


def write_earthengine_csv(table, path):
    shapes = shapely.to_geojson(table.to_crs(4326).geometry.array)
    pd.DataFrame({"system:index": table.index, "landcover": table["class"], ".geo": shapes}).to_csv(path, index=False)


@pytest.mark.parametrize(
    ("name", "write_table"),
    [("a.geojson", lambda table, path: table.to_crs(4326).to_file(path)), ("a.shp", gpd.GeoDataFrame.to_file),
     ("a.parquet", gpd.GeoDataFrame.to_parquet), ("a.zip", write_zipped_shapefile), ("a.kml", write_kml),
     ("a.kmz", write_kml), ("layers.gpkg", write_layers), ("folder", write_files),
     ("export.csv", write_earthengine_csv),("folder", write_files_with_another_field), ("folder", write_batches)],
)  # fmt: skip
def test_all_formats_yield_same_pixels(site, name, write_table):
    write_table(make_polygons(), site / name)
    polygons = read_polygons(make_project(site, labels=name))
    _, samples = sample_polygons(polygons)
    assert len(samples) == 18 * 16
    assert [polygons.legend[index].name for index in samples.class_indices] == [
        list(SPECTRA)[col // 20] for col in samples.columns
    ]


@pytest.mark.parametrize(
    "text",
    ["lon,lat,class\n15.001,45.15,a\n15.002,45.151,b\n",
     "\ufeffField survey\r\n\r\nLatitude;Longitude;Class\r\n45,15;15,001; a \r\n;;\r\n45,151;15,002;b\r\n",
     "class\tWKT\na\tPOINT (15.001 45.15)\nb\tPOINT Z (15.002 45.151 3)\n"],
)  # fmt: skip
def test_csv_points_are_read(tmp_path, text):
    (tmp_path / "a.csv").write_bytes(text.encode())
    polygons = read_polygons(make_project(tmp_path, labels="a.csv"))
    assert get_legend_entries(polygons) == [(1, "a"), (2, "b")]
    assert shapely.get_coordinates(polygons.shapes).tolist() == [[15.001, 45.15], [15.002, 45.151]]


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["Water", "forêt", "water ", "WATER", "fore\u0302t", "水"], [(1, "Water"), (2, "forêt"), (3, "水")]),
        ([7.0, 0.0, 300.0], [(0, "0"), (7, "7"), (300, "300")]),
        (["1", "1.0", "grass", "2"], [(1, "1"), (2, "2"), (3, "grass")]),
        ([{"ClassID": 9, "Label": "Town"}, {"ClassID": 4, "Label": "Lake"}], [(4, "Lake"), (9, "Town")]),
        ([{"ClassID": 4, "Label": "Town"}, {"ClassID": 4, "Label": "Lake"}], [(1, "Town"), (2, "Lake")]),
    ],
)
def test_class_spellings_are_normalised(tmp_path, labels, expected):
    assert get_legend_entries(read_test_polygons(tmp_path, labels)) == expected


@given(st.integers(0, 1000), st.integers(0, 4))
def test_spatial_buffer_excludes_only_samples_near_held_out_pixels(seed, radius):
    rows, cols = np.divmod(np.random.default_rng(seed).permutation(900)[:60], 30)
    indices = np.arange(60)
    retained = apply_spatial_buffer(
        Fold(indices[:50], indices[50:]), SampleTable(rows, cols, *[indices] * 5), radius
    ).train
    distances = np.maximum(abs(rows[:50, None] - rows[50:]), abs(cols[:50, None] - cols[50:])).min(axis=1)
    assert np.array_equal(retained, np.flatnonzero(distances > 2 * radius))


def test_sparse_comments_and_class_named_zero_do_not_rename_classes(site):
    table = make_polygons([0, 1, 2])
    table.loc[[0, 7], "remark"] = "check this", "wet"
    table.to_file(site / "polygons.gpkg")
    polygons = read_polygons(make_project(site, classes=[{"code": 0, "name": "0"}]))
    assert [map_class.name for map_class in polygons.legend] == ["0", "1", "2"] and len(polygons.shapes) == 18


def test_class_ambiguous_between_field_and_file_names_raises_error(tmp_path):
    (tmp_path / "in").mkdir()
    for name, layer in make_polygons(["mais", "riz", "coton"]).groupby("class"):
        layer[["geometry"]].assign(zone=[1, 2] * 3).to_file(tmp_path / f"in/{name}.geojson")
    with pytest.raises(LulcError, match="in the field zone, or in the names coton, mais"):
        read_polygons(make_project(tmp_path, labels="in"))


@pytest.mark.parametrize(
    ("name", "fields", "is_class"),
    [("batch2", {"class": None}, False), ("batch3", {}, False), ("study_area", {}, False), ("wetland", {}, True)],
)
def test_unlabelled_layer_is_class_only_with_land_cover_name(site, name, fields, is_class):
    make_polygons()[["geometry"]][:2].assign(**fields).to_file(site / "polygons.gpkg", layer=name)
    polygons = read_polygons(make_project(site))
    assert [map_class.name for map_class in polygons.legend] == [*SPECTRA, *[name] * is_class]
    assert len(polygons.unused) == (0 if is_class else 2)


def test_classes_table_sets_codes_names_and_colours(tmp_path):
    classes = [
        {"code": 1, "name": "Town", "colour": "RED"},
        {"code": 5, "name": "Lake"},
        {"code": 2, "name": "Not drawn yet"},
    ]
    polygons = read_test_polygons(tmp_path, ["wood", "lake", "1", "town"], classes=classes)
    assert get_legend_entries(polygons) == [(1, "Town"), (3, "wood"), (5, "Lake")]
    assert (polygons.class_indices.tolist(), polygons.legend[0].colour) == ([1, 2, 0, 0], "#ff0000")
    assert polygons.notes == ["[[classes]] has Not drawn yet, which no polygon has. Draw some, or check the spelling."]


@pytest.mark.parametrize(
    ("labels", "training", "message"),
    [
        (["a", "b"], {"class_field": "klass"}, "no field 'klass'. Its fields are class"),
        (["a", "A"], {}, "only one class"),
        ([-1, 2], {}, "run from 0 to 65534"),
        ([f"c{index}" for index in range(251)], {}, "251 classes"),
        ([{"crop": "a", "owner": "x"}, {"crop": "b", "owner": "y"}], {}, "more than one field.*crop, owner"),
    ],
)
def test_invalid_classes_raise_error(tmp_path, labels, training, message):
    with pytest.raises(LulcError, match=message):
        read_test_polygons(tmp_path, labels, training=training)


def test_invalid_polygon_file_errors_state_cause(site, monkeypatch):
    def get_error_message(name):
        with pytest.raises(LulcError) as error:
            gee_lulc.check(make_project(site, labels=name))
        return str(error.value)

    make_polygons().to_file(site / "bare.shp")
    (site / "bare.prj").unlink()
    assert "has no CRS" in get_error_message("bare.shp")
    make_polygons().set_crs(4326, allow_override=True).to_file(site / "metres.geojson")
    assert "should be in degrees" in get_error_message("metres.geojson")
    lonlat_table = make_polygons().to_crs(4326)
    lonlat_table.set_geometry(lonlat_table.transform(lambda points: points[:, ::-1])).to_file(site / "swapped.geojson")
    assert all(
        fragment in get_error_message("swapped.geojson") for fragment in ("swapped", "longitude 45.1", "longitude 15.0")
    )
    (site / "broken.geojson").write_text('{"type": "FeatureCollection", "features": [')
    assert "can't be read" in get_error_message("broken.geojson")
    monkeypatch.setattr("gee_lulc.io.vector.MAX_VERTICES", 50)
    assert "90 vertices" in get_error_message("polygons.gpkg")


def test_irregular_geometries_are_repaired_or_reported(tmp_path):
    bow_tie = shapely.Polygon(np.array(make_square(0, 0, 10).exterior.coords)[[0, 2, 1, 3]])
    cases = [
        ("a", bow_tie, None),
        (
            "a",
            shapely.GeometryCollection(
                [shapely.MultiPolygon([make_square(12, 0), make_square(18, 0)]), make_square(24, 0).centroid]
            ),
            None,
        ),
        ("b", make_square(0.1, 20.1, 0.2), None),
        ("b", make_square(30, 30), None),
        ("b", make_square(30, 30), "repeats another"),
        ("", make_square(40, 0), "no class"),
        (None, make_square(45, 0), "no class"),
        ("a", None, "no geometry"),
        ("a", shapely.Polygon(), "no geometry"),
        ("a", make_square(500, 0), "outside the imagery"),
        ("a", make_square(50, 50), "another class claims"),
        ("b", make_square(50, 50), "another class claims"),
        ("b", make_square(56, 0), "under cloud"),
    ]
    labels, shapes, reasons = zip(*cases, strict=True)
    sampler, samples = sample_polygons(
        read_test_polygons(tmp_path, labels, shapes), is_cloudy=lambda rows, cols: rows >= 56
    )
    unused = {int(record["polygon"].split()[-1]): record["reason"] for record in sampler.unused}
    assert sorted(unused) == [feature_number for feature_number, reason in enumerate(reasons, 1) if reason]
    assert all(reasons[feature_number - 1] in reason for feature_number, reason in unused.items())
    counts = np.bincount(samples.polygon_indices).tolist()
    assert 40 <= counts[0] <= 60 and counts[1:] == [16, 16, 1, 1, 16]
    assert "16 pixels claimed by two classes" in sampler.notes[0]


def test_samples_are_balanced_over_polygons_and_cloudy_pixels_are_replaced(tmp_path):
    polygons = read_test_polygons(
        tmp_path,
        ["a", "a", "a", "b"],
        [make_square(0, 0, 30), make_square(40, 0, 10), make_square(55, 0, 2), make_square(0, 35, 20)],
    )
    _, samples = sample_polygons(polygons, points_per_class=100, is_cloudy=lambda rows, cols: rows % 2 == 1)
    assert np.bincount(samples.polygon_indices).tolist() == [49, 49, 2, 100]
    assert np.array_equal(samples.values[:, 0], samples.rows * SIZE + samples.columns)
    assert len(set(samples.values[:, 0])) == 200


@pytest.mark.parametrize("kind", ["polygon", "block"])
def test_overlapping_polygons_are_held_out_together(tmp_path, kind):
    shapes = [
        make_square(0, 0, 6),
        make_square(4, 4, 6),
        make_square(8, 8, 6),
        make_square(30, 0),
        make_square(50, 0),
        make_square(0, 40, 12),
    ]
    _, samples = sample_polygons(read_test_polygons(tmp_path, [*"aaaaab"], shapes))
    split = split_samples(samples, TrainingSettings(split=kind), 10, seed=0)
    assert split.divided_classes == [1]
    for fold in split.folds:
        train, test = (set(samples.polygon_indices[indices]) - {5} for indices in (fold.train, fold.test))
        assert not train & test and len(train & {0, 1, 2}) in (0, 3)
        assert set(samples.class_indices[fold.train]) == {0, 1}


@given(st.lists(st.integers(2, 40), min_size=1, max_size=5), st.floats(0.05, 0.9), st.integers(0, 99))
def test_group_folds_hold_out_fraction_and_score_each_sample_once(counts, fraction, seed):
    units = np.repeat(np.arange(sum(counts)), 3)
    strata = np.repeat(np.arange(len(counts)), 3 * np.array(counts))
    folds = make_group_folds(units, strata, fraction, seed)
    assert sorted(np.concatenate([fold.test for fold in folds])) == list(range(len(units)))
    for fold in folds:
        assert not set(units[fold.train]) & set(units[fold.test])
        for stratum, count in enumerate(counts):
            held_out_count = count - len(set(units[fold.train][strata[fold.train] == stratum]))
            assert 1 <= held_out_count < count and (
                abs(held_out_count - fraction * count) <= 0.5 or held_out_count in (1, count - 1)
            )
