"""Checks a machine with the Python and torch that it has: gradients over each backend, and speed on one card.

It must run from a clone without installing, so it needs only torch, transformers and what they depend on. In particular
it runs without highspy and pydantic, which `make test-selftest` checks.

A split passes if its loss and gradients are the plain model's within 1e-4 in fp32 with TF32 off, and within 0.06 in
bf16. A time is the median of three steps after a warm-up, and memory is the peak of torch's allocated bytes.
"""
