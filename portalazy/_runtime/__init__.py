"""Chooses a device and runs Programs on it."""
