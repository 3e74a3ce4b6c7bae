"""Runs functions in this process or on Dask workers. Independent of imaging and the store."""
