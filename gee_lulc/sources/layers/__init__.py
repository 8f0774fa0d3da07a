"""Predictor layers: their sources, and how they are put on the composite's grid."""
