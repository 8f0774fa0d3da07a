"""Models that classify each pixel from its features."""
