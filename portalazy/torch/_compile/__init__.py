"""Lazy tensors under torch.compile and torch's other tracers."""
