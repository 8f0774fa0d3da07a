"""The project file that `init` writes."""

PROJECT_TEMPLATE = """\
# Paths are relative to this file. docs/project-file.md describes every key.
name = {name}
{aoi}
output = "maps/{slug}-{year}"
engine = "local"          # or "earthengine", with [earthengine] project below
seed = 0

[imagery]
# sensor = "landsat"      # from 1982, at 30 m; remove `source` below, or give your own files
source = "earth-search"   # or "planetary-computer", a STAC URL or file, .SAFE, an image, a directory, a list
start = {year}-01-01        # both days included; remove both to use all of your own files
end = {year}-12-31
# max_cloud = 20          # percent, per scene
# exclude = ["{year}-03-04"]  # dates or scene ids to leave out
cloud_mask = "auto"       # or "qa60", "scl", "cloud-score", "none"
# bands = ["B2", "B3", "B4", "B8"]

# [[layers]]              # more predictors: a raster, "alphaearth", "sentinel-1" or "landsat-temperature"
# name = "terrain"
# source = "copernicus-dem"

[training]
polygons = "training_polygons/{slug}.geojson"   # from `gee-lulc digitise`, `gee-lulc labels starter` or elsewhere
# test_polygons = "validation.geojson"   # an independent set, scored on the delivered map
# class_field = "class"   # needed only where the class field is ambiguous
points_per_class = 1000
test_fraction = 0.3
split = "polygon"         # or "block", "pixel"

[model]
kind = "auto"             # or "rf", "cart", "svm", "boosting", "lda"
trees = 100
# majority = 3            # width of the majority filter, in pixels
# min_mapping_unit = 0.1  # hectares

# [[classes]]             # optional: a class's code, name and colour
# code = 1
# name = "Water"
# colour = "#2b6cb8"
# group = "Natural"       # results are then given by class and by group

# [[corrections]]         # burnt into the delivered map
# source = "lakes.gpkg"
# class = "Water"         # or "nodata"

# [[periods]]             # two or more, for `gee-lulc series`; any [imagery] key may differ
# name = "1995"
# start = 1995-01-01
# end = 1995-12-31
# sensor = "landsat"

# [earthengine]
# project = "my-cloud-project"

# [compute]
# workers = 4
# scheduler = "tcp://127.0.0.1:8786"
"""
