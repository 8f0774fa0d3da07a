"""Change detection between two maps, compared with NumPy."""

import numpy as np
import pandas as pd
import pytest
from scipy import ndimage
from synthetic import WEST, make_project, read_output_files, read_values, write_raster

import gee_lulc
from gee_lulc import LulcError
from gee_lulc.analysis.change_detection import detect_change
from gee_lulc.analysis.class_names import read_class_names

NAMES = ["Water", "Forest", "<i>Urban"]
PIXEL_HECTARES = 0.01 / 0.9996**2  # hectares, on a UTM zone's central meridian
BEFORE_CODES, AFTER_CODES = np.random.default_rng(0).integers(0, 3, (2, 40, 1100), "uint8")  # wider than a tile


def write_map(path, codes, names=NAMES, **options):
    return write_raster(path, codes, tags={f"CLASS_{code}": name for code, name in enumerate(names)}, **options)


def test_classes_match_by_name_and_low_confidence_is_separated(tmp_path):
    before_codes = BEFORE_CODES.copy()
    before_codes[:3] = 255
    before = write_map(tmp_path / "2016/classification.tif", before_codes, nodata=255)
    after = write_map(tmp_path / "2024/classification.tif", 2 - AFTER_CODES, [name.upper() for name in NAMES[::-1]])
    confidence = np.random.default_rng(1).integers(40, 101, (2, *BEFORE_CODES.shape), "uint8")
    for path, confidence_percent in zip((before, after), confidence, strict=True):
        write_raster(path.with_name("confidence.tif"), confidence_percent)
    result = detect_change(before, after, output=tmp_path / "out", min_confidence=60)

    is_low_confidence = (confidence < 60).any(axis=0) & (before_codes != AFTER_CODES)
    transitions = pd.read_csv(tmp_path / "out/transitions.csv").to_dict("records")
    assert len(transitions) == 9
    for row in transitions:
        mask = (before_codes == row["from"]) & (2 - row["to"] == AFTER_CODES)
        assert row["hectares"] == pytest.approx(mask.sum() * PIXEL_HECTARES, rel=1e-4)
        assert row["low_confidence_hectares"] == pytest.approx(
            (mask & is_low_confidence).sum() * PIXEL_HECTARES, rel=1e-4
        )
    water = pd.read_csv(tmp_path / "out/gains.csv").iloc[0]
    assert water.gain == pytest.approx(
        (np.isin(before_codes, [1, 2]) & (AFTER_CODES == 0)).sum() * PIXEL_HECTARES, rel=1e-4
    )
    assert water.loss == pytest.approx(((before_codes == 0) & (AFTER_CODES != 0)).sum() * PIXEL_HECTARES, rel=1e-4)
    codes = {name: code for code, name in read_class_names(tmp_path / "out/change.tif").items()}
    change_codes = read_values(tmp_path / "out/change.tif")[0]
    assert ((change_codes == codes["No change"]) == (before_codes == AFTER_CODES)).all()
    assert ((change_codes == codes["Low-confidence flip"]) == (is_low_confidence & (before_codes != 255))).all()
    assert (
        (change_codes == codes["Forest → <i>Urban"]) == ((before_codes == 1) & (AFTER_CODES == 2) & ~is_low_confidence)
    ).all()
    assert "<i>Urban" not in result.report.read_text("utf-8")


def test_comparison_uses_finer_grid_within_overlap(tmp_path):
    before = write_map(tmp_path / "coarse.tif", BEFORE_CODES[:, :50], metres=20)
    after = write_map(tmp_path / "fine.tif", BEFORE_CODES[:, 10:70].repeat(2, 0).repeat(2, 1), west=WEST + 200)
    result = detect_change(before, after, output=tmp_path / "out")
    assert result.record["changed_hectares"] == 0 and result.record["low_confidence_hectares"] is None
    assert result.record["hectares"] == pytest.approx(80 * 80 * PIXEL_HECTARES)
    assert read_values(tmp_path / "out/change.tif").shape == (1, 80, 80) and "Only 80%" in repr(result)


def test_geographic_map_aligns_with_projected_map(tmp_path):
    before = write_map(tmp_path / "utm.tif", BEFORE_CODES[:, :50])
    after = write_raster(tmp_path / "lonlat.tif", np.ones((99, 99), "float32"), None, 0.01, "EPSG:4326", 14.5, 45.5)
    result = detect_change(before, after, output=tmp_path / "out")
    np.testing.assert_allclose(result.table.hectares, np.bincount(BEFORE_CODES[:, :50].ravel()) * PIXEL_HECTARES, 1e-5)
    assert "matched by code" in repr(result)


def test_mismatched_inputs_are_reported(tmp_path):
    before, output_directory = write_map(tmp_path / "a.tif", BEFORE_CODES), tmp_path / "out"
    with pytest.raises(LulcError, match="do not overlap"):
        detect_change(before, write_map(tmp_path / "far.tif", AFTER_CODES, west=WEST + 50_000), output=output_directory)
    with pytest.raises(LulcError, match=r"legends do not match.*Forest.*Wald"):
        detect_change(
            before, write_map(tmp_path / "de.tif", AFTER_CODES, ["Wasser", "Wald", "Stadt"]), output=output_directory
        )
    with pytest.raises(LulcError, match="percentage"):
        detect_change(before, before, output=output_directory, min_confidence=0.7)
    assert not read_output_files(output_directory)
    assert "has Town" in repr(
        detect_change(before, write_map(tmp_path / "b.tif", AFTER_CODES, [*NAMES[:2], "Town"]), output=output_directory)
    )


def test_output_from_other_sources_is_not_overwritten(site):
    run_result = gee_lulc.run(make_project(site))
    before = read_output_files(run_result.output)
    with pytest.raises(LulcError, match="another command"):
        detect_change(run_result.classification, run_result.classification, output=run_result.output)
    assert read_output_files(run_result.output) == before
    for _ in range(2):
        assert not detect_change(run_result.classification, run_result.classification, output=site / "change").warnings
    (site / "report.html").write_text("mine")
    with pytest.raises(LulcError, match="did not write"):
        detect_change(run_result.classification, run_result.classification, output=site)


def test_min_mapping_unit_equals_connected_components_across_tiles(tmp_path):
    after_codes = np.where(np.random.default_rng(2).random(BEFORE_CODES.shape) < 0.45, AFTER_CODES, BEFORE_CODES)
    paths = write_map(tmp_path / "a.tif", BEFORE_CODES), write_map(tmp_path / "b.tif", after_codes)
    result = detect_change(*paths, output=tmp_path / "out", min_mapping_unit=0.08)
    labels, _ = ndimage.label(after_codes != BEFORE_CODES, np.ones((3, 3)))
    expected = (np.bincount(labels.ravel()) >= 8)[labels] & (labels > 0)
    assert ((read_values(tmp_path / "out/change.tif")[0] > 0) == expected).all()
    assert result.record["changed_hectares"] == pytest.approx(expected.sum() * PIXEL_HECTARES, rel=1e-4)
    assert result.record["raw_changed_hectares"] == pytest.approx((labels > 0).sum() * PIXEL_HECTARES, rel=1e-4)


def test_largest_change_is_listed_first_and_zero_has_no_sign(tmp_path):
    before = write_map(tmp_path / "a/classification.tif", np.repeat([0, 1, 2], [90, 89, 5]).astype("uint8")[None])
    after = write_map(tmp_path / "b/classification.tif", np.repeat([1, 0, 2], [90, 89, 5]).astype("uint8")[None])
    write_raster(after.with_name("confidence.tif"), np.repeat([10, 99], [90, 94]).astype("uint8")[None])
    result = detect_change(before, after, output=tmp_path / "out")
    page = result.report.read_text("utf-8")
    largest = page[page.index("The largest changes") :]
    assert largest.index("Water") < largest.index("Forest")
    assert result.record["classes"][0]["net"] < 0 and "-0.0" not in repr(result) and ">-0.0<" not in page
