"""From expression graphs to kernel source. Nothing here imports torch, a driver or a backend."""
