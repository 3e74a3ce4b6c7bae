"""The local web application of `cellflow view`."""
