"""Records of what each operation means, crossed with generic checks. Internal: use `portalazy conformance`.

Importing this package, or its `command`, does not import torch.
"""
