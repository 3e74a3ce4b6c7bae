"""Array types and operations shared by all stages."""
