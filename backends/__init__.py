"""Internal: compilers, buffers and launches for each kind of device. No formula logic lives here."""
