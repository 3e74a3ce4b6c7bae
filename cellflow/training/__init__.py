"""Training and evaluation on labelled data."""
