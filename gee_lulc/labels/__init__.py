"""Training polygons: reading, legend construction, pixel sampling and the train/test split."""
