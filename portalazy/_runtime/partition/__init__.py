"""Cuts a call into chunks, to fit a device's memory or to use several devices."""
