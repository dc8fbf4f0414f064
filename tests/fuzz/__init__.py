"""Fuzz targets for what Python reads. Each turns any bytes into files that are nearly right, and uses them."""

TARGETS = ("torch_zip", "configs", "name_maps", "importance")
