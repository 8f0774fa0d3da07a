"""Grids, areas of interest and geometry."""
