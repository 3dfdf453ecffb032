"""Which degrees of `tp`, `cp` and `ep` to estimate. Each choice takes a new graph, so the search climbs among them."""

from collections.abc import Callable, Mapping, Sequence
from math import gcd

from shardwright.core.graph import Graph
from shardwright.core.mesh import LayerAxes, Mesh
from shardwright.core.workload import Workload
from shardwright.search.closed_form_estimate import Score
from shardwright.search.mesh_candidates import divisors
from shardwright.search.pinned_options import Pins

LONG_ROW_TOKENS = 2048  # shorter rows are split only on demand, since each part would be too small for a device
MOST_MOVES = 4

Degrees = Mapping[str, Sequence[int]]  # of each axis, in ascending order


def candidate_degrees(
    meshes: Sequence[Mesh], graph_at: Callable[[int, LayerAxes], Graph], workload: Workload, pins: Pins
) -> Degrees:
    tp, cp = (sorted({mesh.degree(axis) for mesh in meshes}) for axis in ("tp", "cp"))
    graph = graph_at(pins.microbatch or 1, LayerAxes())
    tokens = graph.unpadding.longest.tokens if graph.unpadding else graph.example_tokens
    for_other_tools = pins.split == "blocks"
    # Whoever pins replicated state wants plain parameters, and whoever gives rules has said how to split the experts.
    is_plain = pins.state == "replicated" or workload.optimizer == "adafactor" or not pins.schedule_type.drains
    may_place = not (is_plain or for_other_tools or pins.rules is not None)
    experts = gcd(*(each.experts for each in graph.parameters.values() if may_place)) or 1
    widths = {mesh.stride("pp") for mesh in meshes}
    ep = [degree for degree in divisors(experts) if any(width % degree == 0 for width in widths)]
    is_long = tokens >= LONG_ROW_TOKENS - 1 and not for_other_tools  # a causal row's last position is not computed
    return {"ep": [pins.ep] if pins.ep else ep, "tp": tp, "cp": cp if is_long else cp[:1]}


def climb(degrees: Degrees, estimate: Callable[[LayerAxes], Score | None], margin: float) -> None:
    """Each axis grows in turn for as long as that helps. Then the best so far moves to its best neighbour.

    `estimate` is called once for each choice. It returns `None` if that cannot be laid out.
    """
    scores: dict[LayerAxes, Score | None] = {}
    start = LayerAxes(**{axis: own[0] for axis, own in degrees.items()})

    def score(axes: LayerAxes) -> Score | None:
        return scores[axes] if axes in scores else scores.setdefault(axes, estimate(axes))

    def leader() -> LayerAxes:
        return min(((found, axes) for axes, found in scores.items() if found), default=(None, start))[1]

    for axis, own in degrees.items():  # `cp` adds nothing that a larger degree would make up for, so it has no margin
        base = leader()
        for degree in own:
            best, new = scores.get(leader()), score(base._replace(**{axis: degree}))
            if best and new and best.fullness == 1 and new > (1, (1 if axis == "cp" else margin) * best.step_s):
                break
    for _ in range(MOST_MOVES if len(degrees["cp"]) * len(degrees["ep"]) > 1 else 0):
        base = leader()
        for neighbour in _neighbours(base, degrees):
            score(neighbour)
        if leader() == base:
            break


def _neighbours(axes: LayerAxes, degrees: Degrees) -> list[LayerAxes]:
    """The next degree up or down on one axis, or on both `tp` and `cp`, which can stand in for each other."""

    def moved(start: LayerAxes, axis: str, steps: int) -> LayerAxes:
        at = degrees[axis].index(getattr(start, axis)) + steps
        return start._replace(**{axis: degrees[axis][min(max(at, 0), len(degrees[axis]) - 1)]})

    single = [moved(axes, axis, steps) for axis in degrees for steps in (-1, 1)]
    return single + [moved(moved(axes, "tp", steps), "cp", -steps) for steps in (-1, 1)]
