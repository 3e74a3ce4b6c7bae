"""Planning: the names of the inputs, and which stored results can be reused."""
