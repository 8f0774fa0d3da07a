"""Interactive geemap widget for drawing training polygons with a live preview, and labelling validation points."""
