"""Reductions and solves under torch's autograd and torch.func."""
