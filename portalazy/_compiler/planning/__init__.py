"""The choices that fit a Program to a device, and a call to its kernel."""
