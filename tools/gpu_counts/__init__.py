"""Counts the instructions that a GPU would run for the benchmark rows, without a GPU. See docs/gpu-counts.md."""
