"""Results, tables, images and HTML pages."""
