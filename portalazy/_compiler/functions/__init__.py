"""Functions that are built from the primitive operations."""
