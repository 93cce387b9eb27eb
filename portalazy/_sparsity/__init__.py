"""Sparsity patterns as NumPy arrays on the host, and the tables by which kernels walk them. No array is M x N."""
