"""Frozen data that every other package speaks: graphs, clusters, workloads, schedules and plans."""
