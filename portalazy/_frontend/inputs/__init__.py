"""Checks the user's arrays, numbers and patterns, and makes formulas of them."""
