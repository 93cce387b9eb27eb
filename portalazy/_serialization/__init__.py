"""Pickling. Importing this package makes lazy tensors, patterns, products, routines and explanations picklable.

Pickles outlive releases, so a stream names none of our private modules, classes or attributes. Since format 3, each
object is stored as the call `portalazy._serialization.load(version, data)`. `data` is a dict: its "kind" is a tag like
"band", and its other keys are the fields of that kind. A field holds plain Python data, an array, a public class, or
another stored object. Pickle stores an object once, however many fields hold it, so variables stay shared. Attributes
that a user has added to an object follow as pickle's ordinary state.

- `stream.py` has `load`, and connects the table of kinds to pickle.
- `kinds.py` is that table: for each tag, how to get the fields from an object and an object from the fields.
- `graphs.py` stores an expression graph as a flat list.
- `old_formats.py` turns formats 1 and 2, which named our classes, into the same data.

To rename, move or restructure a class, change its functions in `kinds.py`, and keep the tag and the field names. To
add a kind, a field or an operation, or to change the meaning of one:

1. Raise `stream.VERSION`, so that earlier releases refuse the new streams.
2. Make `load` upgrade the data of earlier versions. The names of the operations are part of the format too.
3. Add a sample to tests/stored/samples.py, and store the new format with that script. Keep the earlier files.
"""

from portalazy._serialization import kinds, old_formats
from portalazy._serialization.stream import load

__all__ = ["kinds", "load", "old_formats"]
