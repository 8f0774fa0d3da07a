"""Patches (4-connected pixels of one class) of a raster that is read in strips of rows."""
