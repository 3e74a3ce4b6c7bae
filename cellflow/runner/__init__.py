"""Plans a run and carries it out. This is the only place that knows Dask."""
