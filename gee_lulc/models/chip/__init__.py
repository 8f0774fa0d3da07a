"""Models that classify a square of pixels: networks and texture."""
