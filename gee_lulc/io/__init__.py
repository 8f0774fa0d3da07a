"""Read and write files, and connect to services."""
