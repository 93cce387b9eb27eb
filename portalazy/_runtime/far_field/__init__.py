"""Sums of smooth kernels in linear time, to a tolerance: far boxes of points meet through a few proxies each.

`method.py` has the steps, and docs/internals.md explains them.
"""
