"""Sums in the shape of a matrix product. `interface.py` says what they are, and `choice.py` who computes them."""
