"""From a Program and its Plan to kernel source."""
