"""The code for long sums that have the shape of a matrix product."""
