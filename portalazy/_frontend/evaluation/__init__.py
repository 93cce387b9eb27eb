"""Turns a formula and a reduction into calls, and their results into the user's arrays."""
