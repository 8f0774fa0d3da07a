"""map.html: the map, the composite, confidence and the polygons over a base map, in one file."""

import math
import re
from importlib.resources import files
from itertools import count
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import folium
import numpy as np
import shapely
from affine import Affine

from ..config.deliverables import OutputSettings
from ..core.legend import Legend
from ..geo.aoi import Aoi
from ..geo.grid import LONLAT, Grid, get_transformer
from ..labels.training_polygons import TrainingPolygons
from .map_images import (
    CONFIDENCE_COLOURS,
    MAX_UPSAMPLING,
    MapImages,
    compute_confidence_ramp,
    make_palette_image,
    reproject_layers,
    to_data_url,
)
from .templating import render_template

MAX_WEB_IMAGE_SIZE = 4096  # pixels: 1,680 km² at 10 m, and the largest image that phones reliably decode
_OPEN_STREET_MAP_CREDIT = "© OpenStreetMap contributors"


def write_web_map(
    path: Path,
    images: MapImages,
    legend: Legend,
    polygons: TrainingPolygons,
    title: str,
    credits: list[str],
    settings: OutputSettings,
) -> None:
    warped, (west, south, east, north) = _reproject_to_web_mercator(images)
    bounds = [[south, west], [north, east]]
    web_map = folium.Map(tiles=None, control_scale=True, max_zoom=20, prefer_canvas=True, zoomSnap=0.25)
    web_map.default_js, web_map.default_css = [], []  # Leaflet is inlined, so that the file opens offline
    # The page reads a pixel's class back from its colour, so that it needs no second copy of the map.
    class_colours = _make_colours_distinct(legend)
    overlays = {
        "Composite": warped.to_colour_image(),
        "Land cover": make_palette_image(warped.classes, np.array(class_colours)),
        "Confidence": warped.to_confidence_image(),
    }
    groups, group_indices = legend.merge_groups()
    if legend.has_groups:
        overlays["Groups"] = make_palette_image(
            warped.classes, np.array([groups[index].rgb for index in group_indices])
        )
    # Folium renders its arguments as templates, so large and untrusted strings are substituted after rendering.
    substitutions, layers = {}, dict[str, folium.map.Layer]()
    for z_index, (name, image) in enumerate(overlays.items(), 1):
        substitutions[placeholder := f"https://layer.invalid/{z_index}"] = to_data_url(image)
        layers[name] = folium.raster_layers.ImageOverlay(placeholder, bounds, show=False, zIndex=z_index)
    layers["Training polygons"] = folium.GeoJson(
        _build_feature_collection(polygons, Grid.from_bounds((west, south, east, north), LONLAT, 1), images.grid),
        marker=folium.CircleMarker(radius=4),
        style_function=lambda feature: {"color": "#111", "weight": 1.5, "fillOpacity": 0.5,
                                        "fillColor": polygons.legend[feature["properties"]["class_index"]].colour},
    )  # fmt: skip
    variables = {name: layer.add_to(web_map).get_name() for name, layer in layers.items()}
    web_map.fit_bounds(bounds)
    leaflet = files(__package__) / "leaflet"
    script, style = ((leaflet / name).read_text("utf-8") for name in ("leaflet.js", "leaflet.css"))
    substitutions["<head>"] = f'<head>\n<meta charset="utf-8">\n<script>{script}</script>\n<style>{style}</style>'
    is_open_street_map = (urlsplit(settings.base_map).hostname or "").endswith("openstreetmap.org")
    substitutions["</html>"] = (
        render_template(
            "web_map.html",
            title=title,
            legend=legend,
            groups=groups if legend.has_groups else [],
            confidence=CONFIDENCE_COLOURS,
            map_variable=web_map.get_name(),
            layer_variables=variables,
            data={
                "classes": [f"{entry.name} ({entry.group})" if entry.group else entry.name for entry in legend],
                "classColours": class_colours,
                "confidenceColours": compute_confidence_ramp().tolist(),
                "polygons": [
                    f"{polygons.legend[index].name}: {name}"
                    for index, name in zip(polygons.class_indices, polygons.names, strict=True)
                ],
                "credits": "; ".join(credits),
                "baseMap": settings.base_map,
                "baseMapCredit": settings.base_map_credit or _OPEN_STREET_MAP_CREDIT * is_open_street_map,
                "needsReferer": is_open_street_map,
            },
        )
        + "</html>"
    )
    html = re.sub(
        "|".join(map(re.escape, substitutions)), lambda match: substitutions[match[0]], web_map.get_root().render()
    )
    path.write_text(html, "utf-8")


def _make_colours_distinct(legend: Legend) -> list[tuple[int, ...]]:
    """Return each class's RGB, changed imperceptibly where an earlier class has the same."""
    colours: list[tuple[int, ...]] = []
    for red, green, blue in (entry.rgb for entry in legend):
        candidates = ((red ^ step >> 6, green ^ step >> 3 & 7, blue ^ step & 7) for step in count())
        colours.append(next(colour for colour in candidates if colour not in colours))
    return colours


def _reproject_to_web_mercator(images: MapImages) -> tuple[MapImages, tuple[float, float, float, float]]:
    """Return `images` in the base map's projection, and their (west, south, east, north) bounds in degrees.

    Leaflet positions an overlay by its bounds only, and does not reproject it.
    """
    source = images.grid
    footprint = Aoi(source.footprint, source.crs)
    central_longitude = footprint.lonlat.envelope.centroid.x
    # Web Mercator centred on the area: the image is the same, but is never split at the antimeridian.
    mercator = f"+proj=merc +a=6378137 +b=6378137 +lon_0={central_longitude} +nadgrids=@null +units=m +wktext +no_defs"
    west, south, east, north = footprint.lonlat.bounds
    (left, right), (bottom, top) = get_transformer(LONLAT, mercator).transform([west, east], [south, north])
    # Small images are upsampled, so that rotation does not shift their pixels visibly.
    pixel_count = source.width * source.height
    pixel_count = max(pixel_count, min(MAX_UPSAMPLING**2 * pixel_count, 1_500_000))
    pixel_size = math.sqrt((right - left) * (top - bottom) / pixel_count)
    width, height = math.ceil((right - left) / pixel_size), math.ceil((top - bottom) / pixel_size)
    target = Grid(mercator, Affine((right - left) / width, 0, left, 0, (bottom - top) / height, top), width, height)
    layers = reproject_layers(np.stack([*images.colour, images.classes, images.confidence]), source, target)
    return MapImages(target, layers[:3], layers[3], layers[4]), (west, south, east, north)


def _build_feature_collection(polygons: TrainingPolygons, lonlat_grid: Grid, display_grid: Grid) -> dict[str, Any]:
    shapes = shapely.simplify(
        lonlat_grid.reproject_geometry(polygons.shapes, polygons.crs), display_grid.pixel_metres / 1e6
    )
    shapes = shapely.transform(shapes, lambda points: points.round(6))
    features = [
        {
            "type": "Feature",
            "id": str(index),
            "geometry": shape.__geo_interface__,
            "properties": {"class_index": int(class_index)},
        }
        for index, (shape, class_index) in enumerate(zip(shapes, polygons.class_indices, strict=True))
    ]
    return {"type": "FeatureCollection", "features": features}
