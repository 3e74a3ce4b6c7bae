"""Pipelines: from presets, files and options to configured stages and their fingerprints."""
