"""Operators made of lazy matrices, and linear systems."""
