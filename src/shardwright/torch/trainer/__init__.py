"""transformers' `Trainer`, on a model that Shardwright has split.

`adapter` keeps a step's batches until the last, and runs them in one schedule. The optimizer is made before the model
is split, and is then given the new parameters by name. Some of the methods that it replaces are private, so a test
checks that they exist.

In a capture of `compute_loss`, a gather returns `Reported`, and a place that stores one gets no guard. That is safe
because the replay on real values must give the captured loss, or the step raises before its update. For evaluation with
logits only the model's call is captured, and transformers' own `prediction_step` runs around it.
"""
