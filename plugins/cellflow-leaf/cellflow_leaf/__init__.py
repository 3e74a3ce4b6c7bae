"""Plant disease from a photo of one leaf, and from the weather where it grew."""
