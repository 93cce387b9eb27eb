"""Tree-to-tree passes over a kernel's body. `order.py` lists them in the order in which they run."""
