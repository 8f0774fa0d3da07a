"""`plot` draws a complete and correctly georeferenced page, on which names stay text."""

import json
import re
import shutil
import subprocess
from itertools import combinations
from xml.etree import ElementTree

import geopandas as gpd
import matplotlib
import numpy as np
import pyproj
import pytest
import shapely
from affine import Affine
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from PIL import Image
from synthetic import CRS, NORTH, WEST, make_square, make_true_map, write_raster
from typer.testing import CliRunner

import gee_lulc
from gee_lulc.cli import app
from gee_lulc.geo.grid import Grid
from gee_lulc.labels.legend_builder import build_legend
from gee_lulc.reporting.map_images import MapImages
from gee_lulc.reporting.map_png import write_map_png
from gee_lulc.reporting.print_map import matplotlib_backend, pillow_backend
from gee_lulc.reporting.print_map.layout import MapContent, compute_layout
from gee_lulc.reporting.print_map.page import Polygon, Text

NAMES = ["$5 or $6", "<b>A & B</b> \\alpha", "Δάσος אגם"]
LONG_NAMES = [f"Discontinuous low-density residential fabric of type {index} with gardens" for index in range(12)]
GRID = Grid(CRS, Affine(10, 0, WEST, 0, -10, NORTH), 60, 60)
RARE_CHARACTER = "\U00016fe1"  # of Nüshu


@pytest.fixture
def map_path(tmp_path):
    tags = {f"CLASS_{code}": name for code, name in enumerate(NAMES, 1)}
    return write_raster(tmp_path / "map.tif", make_true_map().astype("uint8"), tags=tags, nodata=255)


@pytest.fixture(autouse=True)
def use_low_resolution(monkeypatch, request):
    if "resolution" not in request.node.name:
        monkeypatch.setattr("gee_lulc.analysis.map_plot._DPI", 50)


def read_svg_texts(path):
    return [element.text for element in ElementTree.parse(path).iterfind(".//{*}text")]


def make_content(grid=GRID, names=("Water", "Forest", "Urban")):
    legend = build_legend(range(len(names)), [], dict(enumerate(names)))[0]
    images = MapImages(grid, np.empty(0), (make_true_map() - 1).astype("uint8"), np.empty(0))
    return MapContent(grid, images.to_class_image(legend), legend, [12.0] * len(names), "Title", ["Credit"])


def lay_out_page(grid=GRID, names=("Water", "Forest"), paper="A4"):
    page = compute_layout(make_content(grid, names), paper, pillow_backend.measure_text)
    return page, [item for item in page.items if isinstance(item, Text)]


def test_svg_has_every_element_as_literal_text(map_path, tmp_path):
    zones = gpd.GeoDataFrame(
        {"ward": ["$North$", "South\x01", "Elsewhere"]},
        geometry=[make_square(-5, 0, 30), make_square(30, 30, 20), make_square(500, 0)],
        crs=CRS,
    )
    zones.to_crs(4326).to_file(tmp_path / "zones.geojson")
    options = ["--title", "$x^2$ <i>", "--credit", "© Me", "--zones", str(tmp_path / "zones.geojson"), "--json"]
    with matplotlib.rc_context({"text.usetex": True, "svg.fonttype": "path"}):
        result = CliRunner().invoke(app, ["plot", str(map_path), str(tmp_path / "map.svg"), *options])
    assert json.loads(result.stdout)["warnings"] == ["Left out 1 zone with no area on the map: Elsewhere."]
    texts = read_svg_texts(tmp_path / "map.svg")
    assert {*NAMES, "$x^2$ <i>", "© Me", "$North$", "South", "12.0", "33.3%", "N", "500,200", "15.002°E"} <= set(texts)
    assert any("UTM zone 33N (EPSG:32633)" in text for text in texts)


@pytest.mark.skipif(not shutil.which("pdftotext"), reason="Poppler is absent")
def test_pdf_text_is_extracted(map_path, tmp_path):
    gee_lulc.plot(map_path, tmp_path / "map.pdf", title="नवरंगपुरा")
    text = subprocess.check_output(["pdftotext", tmp_path / "map.pdf", "-"], text=True)
    assert all(name in text for name in (*NAMES[:2], "Δάσος", "नवरंगपुरा"))


def test_paper_size_and_png_resolution(map_path, tmp_path):
    content = gee_lulc.plot(map_path, tmp_path / "map.pdf", paper="a3").output.read_bytes()
    size = map(float, re.search(rb"/MediaBox \[ 0 0 (\S+) (\S+)", content).groups())
    assert [round(points / 72 * 25.4) for points in size] == [297, 420] and b"/FontFile2" in content
    result = gee_lulc.plot(map_path, tmp_path / "map.png")
    with Image.open(result.output) as image:
        assert image.size == (2480, 3508) and image.info["dpi"] == pytest.approx((300, 300), abs=0.01)
        row = np.asarray(image)[1500, :, :3]
    stripes = [np.flatnonzero((row == list(bytes.fromhex(entry["colour"][1:]))).all(axis=1)) for entry in result.rows]
    assert np.diff([stripe.mean() for stripe in stripes]) == pytest.approx([len(stripes[1])] * 2, abs=3)


def test_system_font_supplies_missing_glyph_or_warning_names_it(map_path, tmp_path, monkeypatch):
    pen, builder = TTGlyphPen(None), FontBuilder(1000)
    pen.moveTo((0, 0)), pen.lineTo((0, 700)), pen.lineTo((700, 0)), pen.closePath()
    builder.setupGlyphOrder([".notdef", "rare"])
    builder.setupCharacterMap({ord(RARE_CHARACTER): "rare"})
    builder.setupGlyf(dict.fromkeys([".notdef", "rare"], pen.glyph()))
    builder.setupHorizontalMetrics(dict.fromkeys([".notdef", "rare"], (800, 0)))
    builder.setupHorizontalHeader(ascent=800, descent=-200)
    builder.setupNameTable({"familyName": "Rare", "styleName": "Regular", "psName": "Rare-Regular"})
    builder.setupOS2(), builder.setupPost(), builder.save(tmp_path / "rare.ttf")
    (tmp_path / "damaged.ttf").write_text("not a font")
    paths = [str(tmp_path / "damaged.ttf")]
    monkeypatch.setattr("matplotlib.font_manager.findSystemFonts", lambda: paths)
    monkeypatch.setattr("matplotlib.font_manager.fontManager.ttflist", [*matplotlib.font_manager.fontManager.ttflist])
    (warning,) = gee_lulc.plot(map_path, tmp_path / "map.pdf", title=RARE_CHARACTER).warnings
    assert "No installed font has U+16FE1" in warning
    paths.append(str(tmp_path / "rare.ttf"))
    result = gee_lulc.plot(map_path, tmp_path / "map.pdf", title=RARE_CHARACTER)
    assert not result.warnings and b"+Rare-Regular" in result.output.read_bytes()


@pytest.mark.parametrize(
    ("width", "height", "names", "is_landscape"),
    [
        (3000, 1000, LONG_NAMES[:4], True),
        (1000, 3000, LONG_NAMES, False),
        (1000, 1000, LONG_NAMES, False),
        (1, 3000, ["W" * 300, "b"], False),
        (1000, 1000, [f"Class {index}" for index in range(250)], False),
    ],
)
def test_texts_fit_the_page_without_overlap(width, height, names, is_landscape):
    page, texts = lay_out_page(Grid(CRS, GRID.transform, width, height), names)
    assert (page.width > page.height) == is_landscape and max(page.frame.width, page.frame.height) > 300
    boxes = [shapely.Polygon(page.frame.ring)]
    for text in texts:
        length = pillow_backend.measure_text(text.text) * text.size
        start = -length * {"left": 0, "center": 0.5, "right": 1}[text.align]
        box = shapely.box(text.x + start, text.y - 0.75 * text.size, text.x + start + length, text.y + 0.2 * text.size)
        boxes.append(shapely.affinity.rotate(box, -90 * text.is_vertical, (text.x, text.y)))
    assert shapely.box(20, 20, page.width - 20, page.height - 20).contains(boxes).all()
    assert shapely.STRtree(boxes).query(boxes, "intersects").shape[1] == len(boxes)
    drawn = "".join(text.text for text in texts if text.align == "left").replace(" ", "")
    assert all(name.replace(" ", "") in drawn for name in names)
    assert len(names) > 12 or min(text.size for text in texts) > 7


@pytest.mark.parametrize(
    "grid",
    [
        Grid("EPSG:32632", Affine(30, 0, 250_000, 0, -30, 7_000_000), 500, 400),
        Grid("EPSG:3413", Affine(100, 0, 1e6, 0, -100, -5e5), 500, 400),
        Grid("EPSG:3857", Affine(30, 0, 1e6, 0, -30, 8e6), 500, 400),
        Grid("EPSG:2263", Affine(30, 0, 1e6, 0, -30, 2e5), 500, 400),
    ],
    ids=lambda grid: grid.crs,
)
def test_arrow_scale_and_coordinates_agree_with_proj(grid):
    page, texts = lay_out_page(grid)
    projection, frame = pyproj.Proj(grid.crs), page.frame
    longitude, latitude = projection(*grid.transform @ (250, 200), inverse=True)
    factors = projection.get_factors(longitude, latitude)
    arrow = next(item.points for item in page.items if isinstance(item, Polygon) and item.colour == "#ffffff")
    east, south = arrow[0] - arrow[2]
    assert np.degrees(np.arctan2(east, -south)) == pytest.approx(-factors.meridian_convergence, abs=0.05)

    index = next(index for index, text in enumerate(texts) if re.fullmatch(r"\d+ k?m", text.text))
    value, unit = texts[index].text.split()
    map_units = (texts[index].x - texts[index - 1].x) / frame.width * grid.transform.a * grid.width
    metres = map_units * projection.crs.axis_info[0].unit_conversion_factor / factors.parallel_scale
    assert metres == pytest.approx(int(value) * {"m": 1, "km": 1000}[unit], rel=0.003)

    eastings = [text for text in texts if frame.bottom < text.y < frame.bottom + 12]
    longitudes = [text for text in texts if text.text[-2:] in ("°E", "°W")]
    assert eastings and longitudes
    for text in eastings + longitudes:
        x, y = grid.transform @ ((text.x - frame.left) / frame.width * grid.width, 0)
        expected = x if text in eastings else abs(projection(x, y, inverse=True)[0])
        assert float(re.sub("[,°EW]", "", text.text)) == pytest.approx(expected, abs=1e-4)


def test_geographic_map_has_true_proportions():
    page, _ = lay_out_page(Grid("EPSG:4326", Affine(0.001, 0, 179.95, 0, -0.001, 60.05), 100, 100))
    assert page.frame.width / page.frame.height == pytest.approx(0.5, abs=0.002)


def test_crowded_zone_labels_are_reported(map_path, tmp_path):
    shapes = [make_square(30, 30 + index / 10, 0.1) for index in range(3)]
    zones = gpd.GeoDataFrame({"name": ["One", "Two", "Three"]}, geometry=shapes, crs=CRS)
    (warning,) = gee_lulc.plot(map_path, tmp_path / "map.svg", zones=zones).warnings
    (drawn,) = set(zones["name"]) & set(read_svg_texts(tmp_path / "map.svg"))
    assert "no room for 2 zone labels" in warning and drawn not in warning


def test_back_ends_draw_the_same_image(tmp_path):
    content = make_content()
    pillow_backend.write_png(tmp_path / "0.png", compute_layout(content, "A4", pillow_backend.measure_text), 144)
    matplotlib_backend.write_page(tmp_path / "1.png", content, "A4", 144)
    first, second = (np.asarray(Image.open(tmp_path / f"{index}.png").convert("L").reduce(12), int) for index in (0, 1))
    assert np.abs(first - second).max() < 60


@pytest.mark.parametrize(("name", "is_fast"), [("Forêt → Лес", True), ("水", False), ("غابة", False)])
def test_map_png_uses_matplotlib_only_for_other_scripts(tmp_path, name, is_fast):
    content = make_content(names=[name, "b", "c"])
    images = MapImages(GRID, np.empty(0), np.asarray(content.image), np.empty(0))
    write_map_png(tmp_path / "map.png", images, content.legend, [1, None, 0], "Title", [])
    assert ("Matplotlib" not in Image.open(tmp_path / "map.png").info.get("Software", "")) == is_fast


def test_default_colours_of_named_classes_are_distinguishable():
    legend = make_content(
        names=["Road", "Crops", "Rail", "Quarry", "Orchard", "Airport", "Wetland", "Golf", "Tip"]
    ).legend
    assert min(np.abs(np.subtract(first.rgb, second.rgb)).sum() for first, second in combinations(legend, 2)) > 60


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("map.jpg", {}, ".pdf, .svg, .png"),
        ("map.pdf", {"paper": "A5"}, "A4, A3"),
        ("map.pdf", {"name_field": "ward"}, "--zones"),
        ("map.pdf", {"zones": shapely.box(0, 0, 1, 1)}, "does not overlap"),
        ("mine.pdf", {}, "not written by gee-lulc"),
    ],
)
def test_invalid_arguments_are_explained(map_path, tmp_path, name, options, message):
    (tmp_path / "mine.pdf").write_text("mine")
    with pytest.raises(gee_lulc.LulcError, match=message):
        gee_lulc.plot(map_path, tmp_path / name, **options)
    assert (tmp_path / "mine.pdf").read_text() == "mine"
