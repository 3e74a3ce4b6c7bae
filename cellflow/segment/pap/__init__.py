"""Pap cells: nucleus and cytoplasm by radiating GVF snakes, in crops, fields and slides."""
