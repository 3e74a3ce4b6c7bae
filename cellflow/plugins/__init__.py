"""Discovery and lookup of installed stages, and the scaffold of a new plugin."""
