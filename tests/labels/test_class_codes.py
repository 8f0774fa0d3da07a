"""Class codes and colours are stable across runs, and names take precedence over conflicting codes."""

import json
import shutil

import numpy as np
import pytest
from synthetic import BANDS, make_image, make_polygons, make_project, read_values, write_raster

import gee_lulc
from gee_lulc import LulcError
from gee_lulc.labels.code_registry import REGISTRY_PATH, build_project_legend, register_legend
from gee_lulc.workflows.project_inputs import read_polygons

INITIAL_CODES = {"water": 1, "forest": 2, "urban": 3}


def write_polygons(path, **fields):
    """Write two polygons for each value of the `fields`."""
    columns = {name: np.repeat(np.array(values, object), 2).tolist() for name, values in fields.items()}
    row_count = len(next(iter(columns.values())))
    make_polygons()[["geometry"]][:row_count].assign(**columns).to_file(path)
    return path


def get_codes(legend):
    return {map_class.name: map_class.code for map_class in legend}


def get_polygon_classes(result):
    """Return the class of the first of each two polygons, as (code, name)."""
    return [(result.legend[index].code, result.legend[index].name) for index in result.class_indices[::2]]


def register_polygons(directory, classes=(), **fields):
    """Read polygons with these `fields`, and record their legend as a run does."""
    write_polygons(directory / "a.geojson", **fields)
    result = read_polygons(make_project(directory, labels="a.geojson", classes=list(classes)))
    (directory / "out" / REGISTRY_PATH).parent.mkdir(parents=True, exist_ok=True)
    with register_legend(directory / "out", result.legend):
        return result


def read_files(directory, files, class_field=None, classes=()):
    paths = [write_polygons(directory / f"{index}.geojson", **fields) for index, fields in enumerate(files)]
    return read_polygons(
        make_project(directory, training={"polygons": paths, "class_field": class_field}, classes=classes)
    )


def test_codes_are_stable_under_feature_reordering_in_every_command(site):
    settings = make_project(site)
    expected = read_values(gee_lulc.run(settings).classification)
    legend = read_polygons(settings).legend
    make_polygons()[::-1].to_file(site / "polygons.gpkg")
    assert {row["name"]: row["code"] for row in gee_lulc.check(settings).to_json()["classes"]} == INITIAL_CODES
    gee_lulc.composite(settings, fresh=True)
    assert np.array_equal(read_values(gee_lulc.run(settings, fresh=True).classification), expected)
    assert read_polygons(settings).legend == legend
    assert gee_lulc.run(settings).reused


@pytest.mark.parametrize("state", ["complete", "no model", "superseded"])
def test_output_directory_without_registry_preserves_codes(site, state):
    settings = make_project(site)
    gee_lulc.run(settings)
    (site / "out" / REGISTRY_PATH).unlink()
    if state == "no model":
        shutil.rmtree(site / "out/model")
    if state == "superseded":
        write_raster(site / "image.tif", make_image(seed=1), BANDS)
        gee_lulc.composite(settings)
        assert not (site / "out/classification.tif").exists()
    make_polygons()[6:][::-1].to_file(site / "polygons.gpkg")
    gee_lulc.run(settings)
    make_polygons(["sand", "water", "urban"]).to_file(site / "polygons.gpkg")
    assert get_codes(read_polygons(settings).legend) == {"water": 1, "urban": 3, "sand": 4}


def test_failed_run_and_check_register_nothing(site, monkeypatch):
    def fail_publication(*arguments, **keywords):
        raise LulcError("publication failed")

    gee_lulc.check(make_project(site))
    monkeypatch.setattr("gee_lulc.io.workspace.Workspace.publish_files", fail_publication)
    with pytest.raises(LulcError, match="publication failed"):
        gee_lulc.run(make_project(site))
    assert not (site / "out" / REGISTRY_PATH).exists()


def test_restored_class_reuses_code_and_colour(tmp_path):
    first = register_polygons(tmp_path, label=["a", "b", "c"]).legend
    second = register_polygons(tmp_path, label=["d", "c", "b"]).legend
    assert get_codes(second) == {"b": 2, "c": 3, "d": 4}
    assert second[2].colour not in [map_class.colour for map_class in first]
    third = register_polygons(tmp_path, label=["e", "c", "A", "b"]).legend
    assert get_codes(third) == {"A": 1, "b": 2, "c": 3, "e": 5}
    assert [map_class.colour for map_class in third][:3] == [map_class.colour for map_class in first]


def test_numeric_class_colours_are_stable_under_reordering(tmp_path):
    assert register_polygons(tmp_path, label=[0, 5, 7]).legend == register_polygons(tmp_path, label=[7, 5, 0]).legend


def test_registered_name_overrides_polygon_code(tmp_path):
    register_polygons(tmp_path, label=list(INITIAL_CODES))
    result = register_polygons(tmp_path, class_id=[3, 1, 2], class_name=list(INITIAL_CODES))
    assert get_polygon_classes(result) == [(1, "water"), (2, "forest"), (3, "urban")]
    assert "'water' has code 1 in the map, and not the polygons' code 3" in " ".join(result.notes)


def test_new_name_renames_current_code_but_does_not_reuse_removed_code(tmp_path):
    register_polygons(tmp_path, class_id=[1, 2, 3], class_name=["watr", "forest", "urban"])
    result = register_polygons(tmp_path, class_id=[1, 2], class_name=["water", "forest"])
    assert get_codes(result.legend) == {"water": 1, "forest": 2}
    result = register_polygons(tmp_path, class_id=[1, 3], class_name=["water", "sand"])
    assert get_codes(result.legend) == {"water": 1, "sand": 4}


def test_classes_entries_renumber_rename_and_recolour(tmp_path):
    register_polygons(tmp_path, label=["a", "b", "c"])
    classes = [{"name": "a", "code": 9}, {"name": "bb", "code": 2}, {"code": 3, "colour": "red"}]
    legend = register_polygons(tmp_path, classes, label=["a", "bb", "c"]).legend
    assert (get_codes(legend), legend[1].colour) == ({"a": 9, "bb": 2, "c": 3}, "#ff0000")
    assert get_codes(register_polygons(tmp_path, label=["d", "a", "bb"]).legend) == {"a": 9, "bb": 2, "d": 4}


@pytest.mark.parametrize(("labels", "classes"), [(["a", "b"], [{"name": "b", "code": 1}]), (["a", "1"], [])])
def test_reassigning_registered_code_raises_error(tmp_path, labels, classes):
    register_polygons(tmp_path, label=["a", "b"])
    with pytest.raises(LulcError, match="Code 1 belongs to class 'a'"):
        register_polygons(tmp_path, classes, label=labels)


def test_corrupt_registry_error_names_file(tmp_path):
    register_polygons(tmp_path, label=["a", "b"])
    (tmp_path / "out" / REGISTRY_PATH).write_text(json.dumps({"classes": [{"code": None}]}))
    with pytest.raises(LulcError, match=r"classes\.json can't be read"):
        register_polygons(tmp_path, label=["a", "b"])


def test_project_legend_includes_undrawn_entries(tmp_path):
    register_polygons(tmp_path, label=["a", "b", "c"])
    settings = make_project(tmp_path, classes=[{"name": "new"}, {"code": 2, "colour": "red"}, {"code": 8}])
    legend, indices = build_project_legend(
        settings.classes, settings.output_directory, ["c", "b"], {}, include_undrawn=True
    )
    assert (get_codes(legend), indices.tolist()) == ({"b": 2, "c": 3, "new": 4, "8": 8}, [1, 0])


@pytest.mark.parametrize("class_field", [None, "CLASS_ID"])
@pytest.mark.parametrize(
    ("codes", "names", "expected", "note"),
    [
        ([1], ["urban"], [(3, "urban")], "Code 1 is 'water' in 0.geojson and 'urban' in 1.geojson"),
        ([1, 2], ["forest", "water"], [(2, "forest"), (1, "water")], "Code 2 is 'forest' in 0.geojson and 'water'"),
        ([7], ["Water"], [(1, "water")], "'Water' has code 7 in 1.geojson"),
    ],
)
def test_names_resolve_code_conflicts_between_files(tmp_path, class_field, codes, names, expected, note):
    files = [{"class_id": [1, 2], "class_name": ["water", "forest"]}, {"class_id": codes, "class_name": names}]
    result = read_files(tmp_path, files, class_field)
    assert get_polygon_classes(result) == [(1, "water"), (2, "forest"), *expected]
    assert note in " ".join(result.notes)


def test_single_relabelled_feature_preserves_file_codes(tmp_path):
    fields = {"Classvalue": [10, 10, 10, 20, 20], "Classname": ["forest", "water", "water", "forest", "forest"]}
    assert get_polygon_classes(read_files(tmp_path, [fields]))[:2] == [(20, "forest"), (10, "water")]


def test_conflicting_code_without_name_raises_error(tmp_path):
    files = [{"class_id": [1], "class_name": [name]} for name in ("water", "urban")] + [{"class_id": [1]}]
    with pytest.raises(LulcError, match=r"class of code 1 in .*2\.geojson is unknown"):
        read_files(tmp_path, files)


def test_unrelated_text_field_neither_merges_nor_splits_classes(tmp_path):
    files = [{"class": [code], "surveyor": [name]} for code, name in [(1, "Ann"), (2, "Ann"), (1, "Bo")]]
    assert [code for code, _ in get_polygon_classes(read_files(tmp_path, files))] == [1, 2, 1]


def test_configured_code_field_reports_merged_names(tmp_path):
    result = read_files(tmp_path, [{"class_id": [1, 1, 2], "class_name": ["oak", "pine", "water"]}], "class_id")
    assert len(result.legend) == 2 and "code 1 (oak, pine)" in result.notes[0]


@pytest.mark.parametrize(
    ("classes", "expected"),
    [
        ({1: "forest", 2: "water"}, [(2, "water"), (1, "forest")]),
        ({1: "forest"}, [(3, "water"), (1, "forest")]),
        ({1: "lake"}, [(1, "lake"), (2, "forest")]),
    ],
)
def test_names_resolve_conflicts_between_polygons_and_classes_entries(tmp_path, classes, expected):
    entries = [{"code": code, "name": name} for code, name in classes.items()]
    result = read_files(tmp_path, [{"class_id": [1, 2], "class_name": ["water", "forest"]}], classes=entries)
    assert get_polygon_classes(result) == expected


ARCGIS_FIELDS = {"Classname": ["water", "forest"], "Classvalue": [30, 0], "RED": [0, 20], "Count": [9, 9]}
SCP_FIELDS = {"MC_ID": [30, 0], "C_name": ["lake", "oak"], "MC_name": ["water", "forest"], "C_ID": [1, 2]}


@pytest.mark.parametrize(
    ("fields", "class_field"),
    [
        (ARCGIS_FIELDS, None),
        (ARCGIS_FIELDS, "classname"),
        ({"Classcode": ["W", "F"], **ARCGIS_FIELDS}, None),
        ({name.upper(): values for name, values in ARCGIS_FIELDS.items()}, None),
        (SCP_FIELDS, None),
    ],
)
def test_arcgis_and_scp_sample_codes_are_preserved(tmp_path, fields, class_field):
    assert get_polygon_classes(read_files(tmp_path, [fields], class_field)) == [(30, "water"), (0, "forest")]


@pytest.mark.parametrize("field", ["macroclass", "macroclass_id"])
def test_scp_export_is_read_by_macroclass(tmp_path, field):
    result = read_files(tmp_path, [{"roi_id": ["s1", "s2", "s3"], field: [4, 4, 5], "class_id": [1, 2, 3]}])
    assert get_polygon_classes(result) == [(4, "4"), (4, "4"), (5, "5")]


@pytest.mark.parametrize("labels", [[1, 1.5], ["1", "1,5"], ["water", "1.5"], [1, -9999]])
def test_invalid_code_error_names_file_feature_and_field(tmp_path, labels):
    with pytest.raises(LulcError, match=rf"0\.geojson feature 3 has {labels[1]}.* field 'class'"):
        read_files(tmp_path, [{"class": labels}])


@pytest.mark.parametrize(("labels", "classes"), [(["1.1", "1.5"], []), ([1, 1.5], [{"name": "1.5"}])])
def test_declared_and_hierarchical_decimals_are_names(tmp_path, labels, classes):
    assert get_codes(read_files(tmp_path, [{"class": labels}], classes=classes).legend)["1.5"] == 2


def test_class_zero_is_distinct_from_nodata(site):
    image = make_image()
    image[:, :2] = 0
    write_raster(site / "image.tif", image, BANDS, nodata=0)
    make_polygons([0, 1, 2]).to_file(site / "polygons.gpkg")
    classes = [{"code": 1, "name": "forest"}, {"code": 2, "name": "urban"}]
    settings = make_project(site, classes=classes)
    codes = read_values(gee_lulc.run(settings).classification)[0]
    assert (codes[:2] == 255).all() and (codes[2:, :18] == 0).all()
    assert "only class without a name" in read_polygons(settings).notes[0]
