"""Finds what the user's Python reads and writes while it is traced, since it does not run again.

`bytecode_tracer` follows the running code, and `reads` makes guards of what it looks at. `writes` can undo its changes.

Each global, free variable, attribute and item that is read from an object that existed beforehand becomes a guard. A
place that the pass wrote after reading it calls for a second pass. If that writes nothing more and calls the same ops,
the value was a cache. Otherwise it is a counter, and cannot be traced.

State that only C code holds is invisible, except for the known kinds: buffers such as arrays, random generators,
iterators, context variables and caches. So are another thread's reads, and questions to the system such as
`os.path.exists`.

Two things are left unguarded, so that logging costs no capture: loggers and logging calls whose result is dropped, and
a statistic that is only added to with `+=` and never read.
"""
