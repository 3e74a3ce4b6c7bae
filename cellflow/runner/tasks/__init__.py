"""Functions that run on workers. The first argument of each task is a `TaskContext`."""
