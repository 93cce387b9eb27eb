"""Chooses how a Program's kernel is laid out on a device (a Plan), and how a call is divided among groups (a Grid).

`planner.py` is the entry. Nothing here writes C or touches a device.
"""
