"""The most valuable set of nodes when leaving a node's successor out has a price: a minimum cut."""

from collections import deque
from collections.abc import Iterable, Sequence


def best_closure(values: Sequence[float], edges: Iterable[tuple[int, int, float]]) -> set[int]:
    """The smallest set with the largest sum of `values`, less the capacities of the edges that lead out of it.

    Each node's value flows along shortest paths to the nodes of negative value. What is left over reaches the set.
    """
    left = list(values)
    room: list[dict[int, float]] = [{} for _ in left]
    for source, target, capacity in edges:
        room[source][target] = room[source].get(target, 0.0) + capacity
        room[target].setdefault(source, 0.0)
    chosen: set[int] = set()
    for start in range(len(left)):
        while left[start] > 0 and start not in chosen:
            came_from, end = _search(start, left, room, chosen)
            if end is None:
                chosen.update(came_from)
                break
            path, node = [], end
            while node != start:
                path.append((came_from[node], node))
                node = came_from[node]
            flow = min(left[start], -left[end], *(room[source][target] for source, target in path))
            left[start] -= flow
            left[end] += flow
            for source, target in path:
                room[source][target] -= flow
                room[target][source] += flow
    return chosen


def _search(
    start: int, left: Sequence[float], room: Sequence[dict[int, float]], exhausted: set[int]
) -> tuple[dict[int, int], int | None]:
    """How each node was reached, and the nearest one that can take more, if there is one."""
    came_from, pending = {start: start}, deque([start])
    while pending:
        node = pending.popleft()
        for target, capacity in room[node].items():
            if capacity > 0 and target not in came_from and target not in exhausted:
                came_from[target] = node
                if left[target] < 0:
                    return came_from, target
                pending.append(target)
    return came_from, None
