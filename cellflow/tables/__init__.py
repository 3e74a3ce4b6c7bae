"""Parsers for CSV, TOML and KEEL input."""
