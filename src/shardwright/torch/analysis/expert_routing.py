"""The ops of a mixture of experts that lie between sorting the tokens and putting them back in order.

No one of them keeps the tokens in their places, but together they do. They see only a flat list of tokens, and so work
for a list of any length.
"""

import sympy
from torch import fx

from shardwright.torch.analysis.dimension_flow import DimensionFlow, Layout
from shardwright.torch.analysis.token_layouts import ratio
from shardwright.torch.nodes import op_name, operations
from shardwright.torch.program import ROWS, facts


def mark_routing(flow: DimensionFlow) -> None:
    """The flow of examples has shown that each sorted token meets only its own expert, and returns to its place."""
    for node, state in flow.state.items():
        if facts(node).spec is None or node.op != "call_function":
            continue
        if not isinstance(state, Layout) or _is_sorted(state):
            facts(node).routing = "sorted"
        elif state.holds == "data" and any(_is_sorted(flow.state.get(operand)) for operand in node.all_input_nodes):
            facts(node).routing = "restored"


def _is_sorted(state: object) -> bool:
    return isinstance(state, Layout) and state.order is not None and op_name(state.order) in ("sort", "argsort")


def sorted_ops(graph: fx.Graph) -> set[fx.Node]:
    """Those that are marked so, and any that a pass has put between them."""
    found: set[fx.Node] = set()
    for node in operations(graph):
        marks = [facts(each).routing for each in ([node] if facts(node).spec else node.users) if each.op != "output"]
        if "sorted" in marks or ("restored" not in marks and not found.isdisjoint(node.all_input_nodes)):
            found.add(node)
    return found


def routed_ops(end: fx.Node, inside: set[fx.Node], tokens: sympy.Expr) -> list[fx.Node] | None:
    """An op that restores the order, and the sorted ops behind it. `None` unless they fit any number of `tokens`."""
    members, pending = set(), [end]
    while pending:
        members.add(node := pending.pop())
        pending += [operand for operand in node.all_input_nodes if operand in inside and operand not in members]
    if any(facts(node).updates or not members.issuperset(node.users) for node in members - {end}):
        return None
    for node in {each for member in members for each in (member, *member.all_input_nodes)}:
        tensor, source = facts(node).spec, facts(node).source
        first, *others = (tensor.shape if tensor else [source.key] if source and source.kind == "size" else ()) or [1]
        is_flat = not sympy.sympify(first).free_symbols or (first.has(ROWS) and _is_multiple(first, tokens))
        if not is_flat or any(size.free_symbols for size in others):
            return None
    return sorted(members)


def _is_multiple(size: sympy.Expr, tokens: sympy.Expr) -> bool:
    times = ratio(size, tokens)
    return times is not None and bool(times.is_Integer)
