"""Helpers with no knowledge of land cover."""
