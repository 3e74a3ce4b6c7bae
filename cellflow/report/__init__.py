"""Reports: single HTML pages that open from disk, and the pictures that they show."""
