"""Symbolic matrices."""
