"""Accuracy, intervals, cross-validation and diagnostics of the samples."""
