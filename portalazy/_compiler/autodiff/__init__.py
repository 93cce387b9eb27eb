"""Derivatives of graphs and of Programs."""
