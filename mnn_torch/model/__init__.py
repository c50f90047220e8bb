"""The module that `load` returns: its input checks, batches, provenance and migrations."""
