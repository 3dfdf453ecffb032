"""Cuts, schedules and the simulator: pure functions over a `Graph`."""
