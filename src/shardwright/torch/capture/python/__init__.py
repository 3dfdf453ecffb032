"""Finds what the user's Python reads and writes while it is traced, since it does not run again.

`bytecode_tracer` follows the running code, and `reads` makes guards of what it looks at. `writes` can undo its changes.
"""
