"""Passes over a kernel's statements, which run before it is printed."""
