"""Runs a large call on a k-d tree of its points, and decides whether that would pay."""
