"""The code that accumulates and stores each kind of result."""
