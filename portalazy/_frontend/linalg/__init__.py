"""Products of lazy matrices, and linear systems."""
