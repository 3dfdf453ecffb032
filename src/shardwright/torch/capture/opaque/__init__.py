"""Opaque calls: the pieces of a model that cannot be traced, and so run as the user's own Python at every step.

`call_sites` says which calls those are. `probing` runs the loss on `made_up_values` to learn what each of them does.
`tracing` then puts one op in the graph for each.
"""
