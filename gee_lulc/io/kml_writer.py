"""Stream classified polygons to KML in their colours. GDAL's KML driver has no fills, and LIBKML does not stream."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any
from xml.sax.saxutils import escape

import shapely

from ..core.legend import Legend

_FILL_OPACITY = "b4"


def write_kml(path: Path, rows: Iterable[dict[str, Any]], legend: Legend) -> None:
    """Write `rows`, which have `code`, `name`, `hectares` and a WKB `geometry` in longitude and latitude."""
    with path.open("w", encoding="utf-8") as file:
        file.write('<?xml version="1.0" encoding="UTF-8"?>\n<kml xmlns="http://www.opengis.net/kml/2.2"><Document>\n')
        file.write(f"<name>{escape(path.stem)}</name>\n")
        for map_class in legend:
            colour = _FILL_OPACITY + bytes(map_class.rgb[::-1]).hex()  # KML's order is alpha, blue, green, red
            file.write(
                f'<Style id="class{map_class.code}"><PolyStyle><color>{colour}</color><outline>0</outline></PolyStyle>'
                "</Style>\n"
            )
        for row in rows:
            data = "".join(f'<Data name="{key}"><value>{row[key]}</value></Data>' for key in ("code", "hectares"))
            file.write(
                f"<Placemark><name>{escape(row['name'])}</name><styleUrl>#class{row['code']}</styleUrl>"
                f"<ExtendedData>{data}</ExtendedData><Polygon>"
            )
            for index, ring in enumerate(shapely.get_rings(shapely.from_wkb(row["geometry"]))):
                tag = "innerBoundaryIs" if index else "outerBoundaryIs"
                coordinates = " ".join(f"{x:.9f},{y:.9f}" for x, y in shapely.get_coordinates(ring).tolist())
                file.write(f"<{tag}><LinearRing><coordinates>{coordinates}</coordinates></LinearRing></{tag}>")
            file.write("</Polygon></Placemark>\n")
        file.write("</Document></kml>\n")
