"""Weights on disk: filling a model that has none, training checkpoints, and models for `from_pretrained`.

Every use of transformers' and peft's machinery for weights is in `transformers_weights` and `peft_adapters`, except for
the dtypes and adapters that `torch/models` gives a model.
"""
