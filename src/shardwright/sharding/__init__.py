"""Sharding rules for torch and JAX: matching and checking them, deriving them from a graph, and pricing them.

Both frameworks share one solver, which works on `Relations`, and one price list. They differ only in how shards spread
from the parameters: by our own rule (`runtime_propagation`), or by XLA's (`xla_propagation`).

For a tensor of B bytes on n devices, each device sends B (n - 1) / n in an all-gather or a reduce-scatter, twice that
in an all-reduce, and B (n - 1) / n^2 in an all-to-all.

`check` predicts memory from shapes. Gradients and optimizer state are taken to have their parameter's dtype and spec,
and a tensor without a usable spec counts as replicated.
"""
