"""Functions that are spelled with the primitive operations."""
