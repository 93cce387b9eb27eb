"""Sets of pairs as NumPy arrays on the host, and the tables by which kernels walk them. None is ever M x N."""
