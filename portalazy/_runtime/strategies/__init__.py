"""Decides how a call runs, and runs it that way."""
