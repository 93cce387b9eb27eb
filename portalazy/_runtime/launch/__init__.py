"""Runs one traversal of a Program on one device."""
