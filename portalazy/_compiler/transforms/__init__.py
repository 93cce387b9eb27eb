"""Transformations from a Program to other Programs."""
