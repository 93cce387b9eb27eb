"""Sorts points into a k-d tree, copies arrays into that order, and makes the tree's boxes, all on a call's device."""
