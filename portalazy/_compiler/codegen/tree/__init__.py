"""The tree that a kernel's body is built as: expressions, arrays and statements, and the printer that makes C of it."""
