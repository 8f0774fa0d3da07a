"""The validation mode of a change map."""

import geopandas as gpd
import pytest
import synthetic

import gee_lulc


def test_both_dates_are_shown_and_labelled_for_assess(digitiser_factory, project_factory, site):
    gee_lulc.run(project_factory())
    (site / "out").rename(site / "first")
    image = synthetic.make_image(seed=1)
    image[:, 50:, 20:40] = image[:, 50:, 40:]  # forest becomes urban
    synthetic.write_raster(site / "image.tif", image, synthetic.BANDS)
    maps = [site / "first/classification.tif", gee_lulc.run(project_factory()).classification]
    change_path, points = gee_lulc.change(*maps, output=site / "change").output / "change.tif", site / "points.geojson"
    gee_lulc.validation(change_path, points, size=6, classes="urban")

    mode = digitiser_factory(site / "no project", validation=points).mode
    assert [canvas.imagery.path.parent.name for canvas in mode.canvases] == ["first", "out"]
    assert mode.canvases[0].composite.url != mode.canvases[1].composite.url
    buttons = [{button.description: button for button in column} for column in mode.class_buttons]
    for index, point in enumerate(gpd.read_file(points).to_crs(synthetic.CRS).geometry):
        before = list(synthetic.SPECTRA)[int(point.x - synthetic.WEST) // 200]
        labels = [before, "urban" if before == "forest" and point.y < synthetic.NORTH - 500 else before]
        for date in (index % 2, 1 - index % 2):  # in either order
            assert mode.index == index
            buttons[date][labels[date]].click()
    assert "Every point is labelled" in mode.message.value
    change = gee_lulc.assess(change_path, points, output=site / "assessed").record["changes"][0]
    assert change["gain"] == pytest.approx(2, rel=0.1) and change["loss"] == 0

    mode.show_point(0)
    buttons[0]["None of these"].click()
    assert "Now choose" in mode.message.value and gpd.read_file(points)["before"][0] == "None of these"
    assert gee_lulc.assess(change_path, points, output=site / "assessed").record["points"] == 6
    (site / "first/composite.tif").unlink()
    with pytest.raises(gee_lulc.LulcError, match="no composite"):
        digitiser_factory(validation=points)
