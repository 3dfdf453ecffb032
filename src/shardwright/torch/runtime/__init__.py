"""Runs one rank's part of a plan over torch.distributed.

Stages. Each becomes segments of generated straight-line Python. Every rank has the batch and works out each tensor's
shape from it, so no shapes are sent. A value goes straight to each stage that uses it, and the gradients that return
are summed. With `--compile`, the ops between two products with a weight are compiled as one piece; pieces repeat, so
few are compiled.

Weights. We do not use FSDP2, whose hooks live on the `forward` of modules that a captured stage never calls. Stages
compute on plain working tensors, and only the user and the optimizer see DTensors. That keeps DTensor's dispatch out of
the passes, and lets weight gradients be deferred. Linear layers and embeddings add theirs straight into `.grad`, other
products are deferred by asking autograd twice, and a weight with a gradient hook is left to autograd.

FSDP. Replicas tell each other which parameters they need, in which pass and dtype, and which they use outside their
block; those stay gathered for the step. All then take one list of actions, for as many microbatches as any has, and
skip the passes that they lack.

NCCL. It ignores tags, and may block a card in any call until the other ends have made theirs. So transfers go as
batches of bytes in their pipeline's group, and `tests/traffic.py` replays every test's calls as if each blocked. NCCL
also connects each algorithm and peer at its first use, in memory outside torch's allocator. So `parallelize` opens all
of the plan's groups and peers, in one order and with messages of several sizes, and no group is made later. Only a
batch whose capture has other transfers than the plan's can add a peer.

Agreement. Each call makes one collective on the host: an all-gather of fixed-size notes. A note holds the call's name,
any failure, what is frozen, the seed, the rows and their predicted times, the counts that the loss divides by, and
digests of the batch, the capture and the weights' copies. Replicas join the counts, so their gradients only need adding
up. A rank cuts its batch beforehand, assuming that the freezing and the kind of batch (whole or a share) are as they
were. The ranks meet a second time at the first step, when that assumption fails, after a failure, when digests differ,
when a note has outgrown its size, and when rows move between replicas. Rows are balanced by the plan's costs and not by
a rank's own shapes, which uneven shards would make differ. The loss and the norm stay on the device, and have the same
bits on every rank.

Five things are global to a process, as their counterparts in torch are:

- The table of groups, which all ranks must destroy at the same point.
- An optimizer hook that refuses Adafactor on shards, and an earlier split's shards.
- DTensor's `item`, which for our meshes joins the ranks' terms.
- torch's `clip_grad_norm_` and `get_total_norm`, which from the first pipeline on look up their tensors in a weak list
  of splits.
- Where ranks share a card, a kernel that takes DTensor's all-gathers through the host, since gloo's would crash on a
  GPU's tensors.
"""
