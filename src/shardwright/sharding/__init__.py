"""Applies sharding rules to a `ParamTree`, and finds their faults."""
