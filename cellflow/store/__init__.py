"""The run directory: records, stored results, the published tables, the lock and the status."""
