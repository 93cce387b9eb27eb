"""Finding devices, and choosing the one that runs a call."""
