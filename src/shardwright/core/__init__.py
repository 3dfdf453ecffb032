"""Frozen data that every other package speaks: graphs, clusters, workloads, schedules and plans.

A `Mesh` has named axes. For the model state, a plan's `dp` and `cp` together form two others: `dp_shard`, along which
replicas share one copy, and `dp_replicate`. Experts have a second such mesh, in which `ep` takes the place of `tp`.

Along one axis a tensor is `Replicate`, `Shard` or `Partial`. `collective_between` gives the collective from one
placement to another, `cost/time.py` prices it, and `torch/collectives.py` runs it. Partition specs are the users'
notation, which `placements_of` turns into placements.
"""
