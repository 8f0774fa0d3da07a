"""Pixel and chip models: training, prediction and serialisation."""
