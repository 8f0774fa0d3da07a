"""The print map: one layout, drawn by Matplotlib or, for a run's images, by the faster Pillow."""
