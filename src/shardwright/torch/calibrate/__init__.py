"""Measures the devices of a job, and the links between them.

A node is the ranks of one torchrun. All ranks work at once, and measure:

- `op_overhead_s` on a chain of tiny ops, forward and backward.
- `memory_bytes_per_s` on the sum of two vectors that the caches cannot hold.
- The FLOP rates on square products of random values, in the three layouts of a linear layer's passes.
- Links on round trips between neighbouring ranks, and between the same ranks of neighbouring nodes.

`cost/calibration.py` turns those times into a cluster, and fills in the links that could not be measured.
"""
