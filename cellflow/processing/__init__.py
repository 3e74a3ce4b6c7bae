"""Computes the cells of one image. Independent of Dask and of the run directory."""
