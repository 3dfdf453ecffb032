"""Opaque calls: the pieces of a model that cannot be traced, and so run as the user's own Python at every step.

`call_sites` says which calls those are. `probing` runs the loss on `made_up_values` to learn what each of them does.
`tracing` then puts one op in the graph for each.

The call is the innermost function, module call or `Function.apply` in the error's stack, and in the last resort the
loss itself. A closure is passed over, since it may be made anew in each pass. A call that shares state with traced code
gives way to its caller. Calls that share state with each other get it as `updates`, which keeps them in one stage.

The made-up values never depend on the real weights, so all ranks learn the same. A call's mean over labels becomes a
sum and a traced division, so that loss scaling treats it like any other.
"""
