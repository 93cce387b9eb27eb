"""Code generation: from a Program and its Plan to the source of its kernels.

Emitters build a kernel's body as a tree (`tree/`), passes rewrite it (`passes/order.py`), and it is printed once, into
a Mako skeleton. `kernels.py` is the entry. Whatever depends on the formula is in the tree. Templates hold what no pass
needs to see: a kernel's header and prologue, helper functions, the math library and the dialects.
"""
