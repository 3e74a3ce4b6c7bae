"""Cell outlines supplied by the user: masks, contours and GeoJSON."""
