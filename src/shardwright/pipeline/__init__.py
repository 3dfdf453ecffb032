"""Cuts, schedules and the simulator: pure functions over a `Graph`.

A step is one list of actions, from which each rank takes its own part. All the ranks of an action therefore agree on
its place, and the earliest unfinished action can always proceed. There are three kinds:

- A `Compute` is a forward, backward or weight pass of a tensor-parallel group, whose collectives are ops within it.
- A `Transfer` takes values or their gradients from one stage to another.
- A `Collective` moves the gradients or the weights of a bucket of parameters, along one axis and across a tie.

A class in `schedules` orders the passes and transfers. `collective_buckets` adds the collectives, and under FSDP
`block_collectives` adds those that start within a pass. Before a list first runs, `deadlock` plays it with blocking
calls. The runtime posts calls in that order and only waits for them later, which cannot add a deadlock. An asynchronous
stream's rounds are checked in the tests instead. The loss, changed buffers, outputs, and the moves of a fused weight to
and from the user's layout are sent outside the list, at fixed places around it.

Three estimates add up the terms of `performance_model`. `search/closed_form_estimate.py` gives each device an equal
part, to pick meshes and microbatch sizes. `balancer` has tables of every possible stage, to find cuts to start from.
`simulator` plays the list of actions, to rank candidates and to give a plan its predictions.
"""
