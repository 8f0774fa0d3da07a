"""Analysis of a finished map: validation sampling, adjusted areas, change detection and zonal statistics."""
