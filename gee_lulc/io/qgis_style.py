"""The QGIS style of a polygon layer that has a `code` field."""

from pathlib import Path
from xml.etree.ElementTree import Element, ElementTree, SubElement, indent

from ..core.legend import Legend


def write_polygon_style(path: Path, legend: Legend) -> None:
    """Write a categorised renderer. QGIS applies a .qml file to the layer that has the same stem."""
    root = Element("qgis", version="3.28.0", styleCategories="Symbology")
    renderer = SubElement(root, "renderer-v2", type="categorizedSymbol", attr="code")
    categories, symbols = SubElement(renderer, "categories"), SubElement(renderer, "symbols")
    for map_class in legend:
        code = str(map_class.code)
        SubElement(categories, "category", value=code, symbol=code, label=map_class.name, render="true")
        symbol = SubElement(symbols, "symbol", name=code, type="fill", alpha="1")
        options = SubElement(SubElement(symbol, "layer", {"class": "SimpleFill", "enabled": "1"}), "Option", type="Map")
        colour = ",".join(map(str, (*map_class.rgb, 255)))
        # A hairline of the fill's colour hides the seams that antialiasing leaves between neighbours.
        values = {"color": colour, "style": "solid", "outline_color": colour, "outline_width": "0"}
        for name, value in values.items():
            SubElement(options, "Option", name=name, value=value, type="QString")
    SubElement(root, "layerGeometryType").text = "2"
    indent(root)
    ElementTree(root).write(path, encoding="utf-8")
