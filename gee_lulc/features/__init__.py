"""The features that pixel models read."""
