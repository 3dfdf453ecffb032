"""Sharding rules for torch and JAX: matching and checking them, deriving them from a graph, and pricing them."""
