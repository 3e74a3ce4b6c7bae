"""Loading of labelled data, and its conversion to feature matrices."""
