"""The reports and the web map in Chromium: on a phone, on A4, and under the pointer."""

import geopandas as gpd
import numpy as np
import pytest
from digitiser.browser import CHROMIUM, launch_chromium
from synthetic import BANDS, CRS, make_project, make_square, read_values, write_raster

import gee_lulc

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")

NAMES = [
    "Built-up: <b>dense</b> & {{ old }}",
    "水域と湿地",
    *(f"Discontinuous low-density urban fabric, type {n}" for n in range(10)),
]
A4_WIDTH = 688  # CSS pixels, less the margins
FIND_CLIPPED_CELLS = """() => [...document.querySelectorAll("td, th, h1, figure")]
    .filter(cell => cell.getBoundingClientRect().right > innerWidth + 1).map(cell => cell.textContent)"""


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Twelve overlapping classes in stripes, with a page of each kind."""
    directory, rng = tmp_path_factory.mktemp("pages"), np.random.default_rng(0)
    spectra = rng.uniform(500, 3000, (4, 1, 12)).repeat(5, axis=2) + rng.normal(0, 250, (4, 60, 60))
    for name, values in (("a", spectra), ("b", np.concatenate([spectra[:, :12, ::-1], spectra[:, 12:]], axis=1))):
        write_raster(directory / f"{name}.tif", values.clip(1).astype("uint16"), BANDS)
    shapes = [make_square(row, 5 * index + 1, 3) for index in range(12) for row in (15, 30, 45)]
    gpd.GeoDataFrame({"class": np.repeat(NAMES, 3)}, geometry=shapes, crs=CRS).to_file(directory / "polygons.gpkg")
    classes = [{"name": name, "colour": "#336699", "group": "Urban"} for name in NAMES[2:4]]
    project = make_project(directory, "a.tif", classes=classes, imagery={"offset": 0})
    gee_lulc.run(project)
    gee_lulc.compare(project, ["rf", "lda"])
    project.name = "Ōsaka"
    classification = gee_lulc.run(project).classification
    gee_lulc.validation(classification, directory / "points.geojson", size=120, min_per_class=5)
    points = gpd.read_file(directory / "points.geojson").assign(**{"class": np.resize(NAMES, 120)})
    gee_lulc.assess(classification, points, output=directory / "assessment")
    project.periods, project.output = (
        [{"name": name, "source": directory / f"{name}.tif"} for name in "ba"],
        directory / "series",
    )
    gee_lulc.series(project)
    gee_lulc.change(classification, directory / "series/b/classification.tif", output=directory / "change")
    return directory


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as tab:
        yield tab.page.context


@pytest.fixture
def page(browser):
    page, errors = browser.new_page(), []
    page.on("pageerror", lambda error: errors.append(error))
    yield page
    page.close()
    assert errors == []


@pytest.mark.parametrize(
    "name", ["out/report", "out/comparison", "assessment/report", "series/report", "change/report"]
)
def test_no_column_is_lost_on_a_phone_or_on_paper(directory, page, name):
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto((directory / f"{name}.html").as_uri())
    assert page.locator("td").count() > 50 and page.evaluate(FIND_CLIPPED_CELLS) == []
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    page.emulate_media(media="print")
    page.set_viewport_size({"width": A4_WIDTH, "height": 1000})
    assert page.evaluate(FIND_CLIPPED_CELLS) == []


def test_pages_link_to_each_other_and_name_their_subject(directory, page):
    page.goto((directory / "out/report.html").as_uri())
    for link, expected in (
        ("Models compared", "95% interval"),
        ("Interactive map", "Swipe"),
        ("Accuracy report", "Areas"),
    ):
        page.get_by_role("link", name=link).click()
        page.get_by_text(expected).first.wait_for()
    page.goto((directory / "assessment/report.html").as_uri())
    assert page.title() == "Accuracy and areas: Ōsaka" and "longitude 15.0000" in page.inner_text("body")


def locate_pixel(page, row, column):
    """Return the screen position of a pixel's centre."""
    centre = gpd.GeoSeries([make_square(row, column, 1).centroid], crs=CRS).to_crs(4326).iloc[0]
    script = "position => window[document.querySelector('.folium-map').id].latLngToContainerPoint(position)"
    point = page.evaluate(script, [centre.y, centre.x])
    return point["x"], point["y"]


def test_click_gives_class_and_confidence_and_tooltips_are_text(directory, page):
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto((directory / "out/map.html").as_uri())
    page.get_by_label("Land cover", exact=True).uncheck()  # a hidden layer still answers
    page.locator("summary").click()
    codes, confidence = (read_values(directory / f"out/{name}.tif")[0] for name in ("classification", "confidence"))
    for row, column in ((55, 2), (50, 7), (45, 12), (40, 17), (30, 58)):
        page.mouse.click(*locate_pixel(page, row, column))
        popup = page.locator(".leaflet-popup", has_text=f"Confidence {confidence[row, column]}%").last
        assert popup.locator("b").inner_text().removesuffix(" (Urban)") == NAMES[codes[row, column] - 1]
        page.locator(".leaflet-popup-close-button").last.click()
        page.locator(".leaflet-popup").wait_for(state="detached")
    page.mouse.move(*locate_pixel(page, 16, 2))
    page.locator(".leaflet-tooltip", has_text=f"{NAMES[0]}: polygons.gpkg feature 1").wait_for()
    assert not [url for url in requests if url.startswith("http")]


def test_layers_have_opacity_and_a_swipe(directory, page):
    page.goto((directory / "out/map.html").as_uri())
    page.get_by_label("Land cover: opacity").fill("0.4")
    page.get_by_label("Swipe to the composite").check()
    page.mouse.move(650, 200), page.mouse.down(), page.mouse.move(500, 200), page.mouse.up()
    image = page.locator("img[src^='data:image/png']")
    style = image.evaluate("image => [image.style.opacity, parseFloat(image.style.clipPath.split(' ').at(-1))]")
    assert style == ["0.4", pytest.approx(500 - image.bounding_box()["x"], abs=1)]


def test_base_map_loads_with_a_referer_from_a_served_page(directory, page):
    referers = []
    page.route(
        "https://tile.openstreetmap.org/**",
        lambda route: referers.append(route.request.headers["referer"]) or route.abort(),
    )
    page.route("http://127.0.0.1:8000/map.html", lambda route: route.fulfill(path=directory / "out/map.html"))
    page.goto("http://127.0.0.1:8000/map.html")
    assert set(referers) == {"http://127.0.0.1:8000/"} and "© OpenStreetMap" in page.inner_text(
        ".leaflet-control-attribution"
    )


def test_swipe_zooms_and_shows_each_period(directory, page):
    page.goto((directory / "series/report.html").as_uri())
    images = page.locator("#swipe img")
    width = images.first.bounding_box()["width"]
    page.get_by_label("Zoom in").click()
    assert images.first.bounding_box()["width"] == pytest.approx(2 * width)
    assert len({image.get_attribute("src") for image in images.all()}) == 4
    page.get_by_label("The date on the left").select_option("a")
    assert len({image.get_attribute("src") for image in images.all()}) == 2
