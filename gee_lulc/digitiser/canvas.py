"""The geemap map and its layers: the composite, the classification, the AOI, the polygons and the drawing tool."""

import math
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import geemap
import ipyleaflet
import ipywidgets as widgets
import shapely

from .composite_view import Box, Imagery, View
from .worker import Worker

HIGHLIGHT_COLOUR = "#ffe600"
_BLANK_IMAGE_URL = "data:image/gif;base64,R0lGODlhAQABAAAAACH5BAEKAAEALAAAAAABAAEAAAICTAEAOw=="
_BUCKET_COUNT = 32  # polygons are hashed into layers, because a change resends a whole layer to the browser
_TYPICAL_MAP_SIZE_PIXELS = 850, 680
_MAX_VIEW_SIZE_PIXELS = 2600
_PANE_Z_INDICES = {"overview": 210, "composite": 220, "classification": 300, "similarity": 310}
_DRAWING_STYLE = {"color": HIGHLIGHT_COLOUR, "weight": 2, "fillOpacity": 0.05}

StyledShape = tuple[str, shapely.Geometry, dict[str, Any]]  # a key, a shape in degrees, and its Leaflet style


class Canvas:
    def __init__(self, on_error: Callable[[Exception], None]) -> None:
        self.imagery: Imagery | None = None
        self._backdrops: Mapping[str, Callable[[], Imagery]] = {}
        self.worker = Worker(on_error)
        panes = {name: {"zIndex": z_index, "pointerEvents": "none"} for name, z_index in _PANE_Z_INDICES.items()}
        disabled_controls = dict.fromkeys(
            ("draw_ctrl", "search_ctrl", "toolbar_ctrl", "measure_ctrl", "fullscreen_ctrl"), False
        )
        with warnings.catch_warnings():  # geemap permanently disables all warnings
            self.map = geemap.Map(
                ee_initialize=False,
                height="100%",
                max_zoom=20,
                zoom_snap=0.5,
                double_click_zoom=False,
                panes=panes,
                **disabled_controls,
            )
        self.map.add_class("lulc-map")
        self._streets_layer = ipyleaflet.basemap_to_tiles(ipyleaflet.basemaps.OpenStreetMap.Mapnik)
        self.overview, self.composite, self.classification, self.similarity = (
            ipyleaflet.ImageOverlay(url=_BLANK_IMAGE_URL, bounds=[(0, 0), (0, 0)], pane=name, name=name)
            for name in _PANE_Z_INDICES
        )
        self.aoi_layer = _make_outline_layer("area", color="white", dashArray="8 6", weight=2)
        self.similarity.opacity = 0.65
        self._casing_layer = _make_outline_layer("mark casing", color="black", weight=4)  # for bright ground
        self.highlight_layer = _make_outline_layer("mark", color=HIGHLIGHT_COLOUR, weight=2)
        self._bucket_layers = [_make_geojson_layer("polygons", point_style={"radius": 5}) for _ in range(_BUCKET_COUNT)]
        self._bucket_summaries: list[list[Any]] = [[] for _ in self._bucket_layers]
        self.map.layers = (
            self.overview,
            self.composite,
            self.classification,
            self.similarity,
            self.aoi_layer,
            *self._bucket_layers,
            self._casing_layer,
            self.highlight_layer,
        )
        line_style = {"color": HIGHLIGHT_COLOUR, "weight": 2}
        draw_options = {
            "pathOptions": _DRAWING_STYLE,
            "templineStyle": line_style,
            "hintlineStyle": line_style | {"dashArray": [5, 5]},
            "continueDrawing": True,
            "snappable": False,
            "tooltips": False,
        }
        self.draw_control = ipyleaflet.GeomanDrawControl(
            polygon=draw_options, rectangle=draw_options, hide_controls=True
        )
        self.map.add(self.draw_control)

        self.palette_selector = widgets.Dropdown(tooltip="Backdrop").add_class("lulc-backdrop")
        self.streets_toggle = widgets.ToggleButton(description="Streets (online)", tooltip="Load OpenStreetMap tiles")
        self._backdrop_note = widgets.Label()
        self.backdrop_controls = [self.palette_selector, self.streets_toggle, self._backdrop_note]
        self.opacity_slider = widgets.FloatSlider(0.45, min=0, max=1, step=0.05, description="Overlay", readout=False)
        widgets.jslink((self.opacity_slider, "value"), (self.classification, "opacity"))
        self.palette_selector.observe(lambda _: self._show_palette(), "value")
        self.streets_toggle.observe(lambda _: self._show_palette(), "value")
        self.observe_view(lambda: self.worker.submit_job(self._render_view))

    @property
    def view(self) -> View | None:
        """The browser's viewport, or the whole composite until a browser has displayed the map."""
        (left, top), (right, bottom) = self.map.pixel_bounds or ((0, 0), (0, 0))
        box = self.map.west, self.map.south, self.map.east, self.map.north
        if right <= left or bottom <= top or box[2] <= box[0] or box[3] <= box[1]:
            return self.imagery.full_view if self.imagery else None
        return View(
            box, min(round(right - left), _MAX_VIEW_SIZE_PIXELS), min(round(bottom - top), _MAX_VIEW_SIZE_PIXELS)
        )

    @property
    def degrees_per_pixel(self) -> float:
        return 360 / 256 / 2**self.map.zoom

    def observe_view(self, callback: Callable[[], None]) -> None:
        """Call `callback` whenever the map is panned, zoomed or resized."""
        self.map.observe(lambda _: callback(), ["bounds", "pixel_bounds"])

    def is_visible(self, geometry: shapely.Geometry) -> bool:
        """Return whether `geometry`, in degrees, is in the viewport. True until a browser has displayed the map."""
        west, east = self.map.west, self.map.east
        if east <= west:
            return True
        views = [shapely.box(west + offset, self.map.south, east + offset, self.map.north) for offset in (0, -360, 360)]
        return bool(shapely.intersects(geometry, views).any())

    def set_draw_mode(self, mode: str | None) -> None:
        """Set the drawing mode, and discard any unfinished shape, which requires a change of `current_mode`."""
        self.draw_control.current_mode = None
        self.draw_control.current_mode = mode

    def show_imagery(self, imagery: Imagery | None, backdrops: Mapping[str, Callable[[], Imagery]] = {}) -> None:
        """Display `imagery`. `backdrops` opens further imagery on demand, by label."""
        is_first_imagery, self.imagery, self._backdrops = self.imagery is None, imagery, backdrops
        self.aoi_layer.data = _make_feature_collection([imagery.aoi.lonlat] if imagery and imagery.aoi else [])
        palette, palettes = self.palette_selector.value, [*(imagery.palettes if imagery else []), *backdrops]
        self.palette_selector.options = palettes
        self.palette_selector.value = palette if palette in palettes else next(iter(palettes), None)
        if imagery and is_first_imagery:
            self.fly_to_bounds(imagery.full_view.box)
        self._show_palette()

    def show_shapes(self, shapes: Iterable[StyledShape]) -> None:
        buckets: list[list[StyledShape]] = [[] for _ in self._bucket_layers]
        for shape in shapes:
            buckets[hash(shape[0]) % _BUCKET_COUNT].append(shape)
        for index, bucket in enumerate(buckets):
            if (summary := [(key, style) for key, _, style in bucket]) != self._bucket_summaries[index]:
                features = [_make_feature(shape, style | {"interactive": False}) for _, shape, style in bucket]
                self._bucket_layers[index].data = {"type": "FeatureCollection", "features": features}
                self._bucket_summaries[index] = summary

    def highlight_shapes(self, *shapes: shapely.Geometry) -> None:
        self._casing_layer.data = self.highlight_layer.data = _make_feature_collection(shapes)

    def show_handles(self, shape: shapely.Geometry | None) -> None:
        """Make the vertices of `shape` draggable, or remove the handles if it is None."""
        point_properties = {"type": "circlemarker", "options": _DRAWING_STYLE}
        self.draw_control.data = [] if shape is None else [_make_feature(shape, _DRAWING_STYLE, **point_properties)]

    def fly_to_bounds(self, box: Box, max_zoom: int = 17) -> None:
        west, south, east, north = box
        latitude = (south + north) / 2
        spans = east - west, (north - south) / math.cos(math.radians(latitude))
        fitting_scale = min(
            size_pixels * 360 / 256 / max(span, 1e-9)
            for size_pixels, span in zip(_TYPICAL_MAP_SIZE_PIXELS, spans, strict=True)
        )
        with self.map.hold_sync():
            self.map.center = [latitude, (west + east) / 2]
            self.map.zoom = min(max_zoom, math.floor(2 * math.log2(fitting_scale)) / 2)

    def _show_palette(self) -> None:
        is_streets_selected = self.streets_toggle.value
        data_layers = [layer for layer in self.map.layers if layer is not self._streets_layer]
        self.map.layers = (self._streets_layer, *data_layers) if is_streets_selected else tuple(data_layers)
        set_overlay_image(self.overview, None, None)
        self.worker.submit_job(self._render_view)

    def _render_view(self) -> None:
        imagery, view, palette = self.imagery, self.view, self.palette_selector.value
        if open_backdrop := self._backdrops.get(palette):
            self._backdrop_note.value = "Loading…"
            try:
                imagery = open_backdrop()
            except Exception:
                self.palette_selector.index = 0
                raise
            finally:
                self._backdrop_note.value = ""
            palette = next(iter(imagery.palettes))
        if imagery is None or view is None or palette not in imagery.palettes or self.streets_toggle.value:
            set_overlay_image(self.composite, None, None)
            return
        set_overlay_image(self.composite, imagery.render_view(view, palette), view)
        if self.overview.url == _BLANK_IMAGE_URL:  # fills the edges while the map is dragged
            set_overlay_image(self.overview, imagery.render_view(imagery.full_view, palette), imagery.full_view)


def set_overlay_image(layer: ipyleaflet.ImageOverlay, url: str | None, view: View | None) -> None:
    with layer.hold_sync():
        layer.url = url or _BLANK_IMAGE_URL
        if view:
            west, south, east, north = view.box
            layer.bounds = [(south, west), (north, east)]


def _make_feature(shape: shapely.Geometry, style: dict[str, Any], **properties: Any) -> dict[str, Any]:
    return {"type": "Feature", "properties": {"style": style, **properties}, "geometry": shape.__geo_interface__}


def _make_feature_collection(shapes: Iterable[shapely.Geometry]) -> dict[str, Any]:
    return {"type": "FeatureCollection", "features": [_make_feature(shape, {}) for shape in shapes]}


def _make_outline_layer(name: str, **style: Any) -> ipyleaflet.GeoJSON:
    return _make_geojson_layer(name, style=style | {"fill": False, "interactive": False})


def _make_geojson_layer(name: str, **options: Any) -> ipyleaflet.GeoJSON:
    return ipyleaflet.GeoJSON(name=name, data=_make_feature_collection([]), **options)
