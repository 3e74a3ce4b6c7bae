"""The cases of time_everything.py. Each group is a module with `list_cases(inputs)`."""
