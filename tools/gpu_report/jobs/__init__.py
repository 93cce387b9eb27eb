"""The functions that workers run. Each takes and returns what JSON can hold: see `steps.Step`."""
