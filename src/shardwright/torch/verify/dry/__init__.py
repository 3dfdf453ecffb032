"""Steps one rank of a plan of any size, with no weights and no other ranks.

It uses a subclass of `Split` that replaces three things: the other ranks, the weights' values, and which microbatches
are stepped. The batch and the ranks' notes stay real, and only the passes run on fake tensors. The plan's budget for
NCCL is taken off both the prediction and the capacity, since only tensors are counted.
"""
