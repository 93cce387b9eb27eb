"""Checks a device against dense torch. Internal: use `portalazy conformance`.

A record pairs a lazy formula or a reduction with its dense reference. A subject is the records that share one kernel. A
case is a subject with a dtype, a batch shape, an axis and a plan, and so is one compile. A trial runs a case at one
size on one kind of data, and an observation is one of its results beside the reference.

Importing this package, or its `command`, does not import torch.
"""
