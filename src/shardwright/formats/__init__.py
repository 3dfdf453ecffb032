"""One reader for each kind of file that users bring.

A checkpoint's reader gives shapes at once, and values by window. Checksums are verified when values are first read, so
`inspect` verifies none. Nested keys are joined by `/`, or by `.` for torch.

Some formats leave things unsaid. Sizes assume float32 where there is no dtype. NumPy saves bfloat16 as two untyped
bytes, which are read as bfloat16. A compressed npz member or Orbax chunk is read whole, whatever the window.

torch's own `dcp.load` also reads a training checkpoint's `save-*/model`, which has a tied tensor under its first name
only.
"""
