"""The parts of a graph that could run on the ranks that hold the experts: grouped products and what lies between."""

from collections import defaultdict
from typing import NamedTuple

from torch import fx

from shardwright.torch.analysis.token_layouts import along, operand_layouts
from shardwright.torch.nodes import ndim, op_name, operations, producer, spec
from shardwright.torch.ops import OpCall, Trait, has
from shardwright.torch.program import Sizes, facts


class ExpertRegion(NamedTuple):
    """Its ops have a row for each pair of a token and an expert, sorted by expert, and treat each row on its own."""

    offsets: fx.Node  # where each expert's rows end
    ops: list[fx.Node]
    rows_in: list[fx.Node]  # the operands from outside that have such rows
    weights: list[fx.Node]  # the parameters, and the transposes and casts of them that the products take

    @property
    def parameters(self) -> list[str]:
        return [name for node in self.weights if (name := facts(node).parameter)]


def find_expert_regions(graph: fx.Graph, sizes: Sizes) -> list[ExpertRegion]:
    """Only those whose weights no other op uses."""
    products: dict[fx.Node, list[fx.Node]] = defaultdict(list)
    for node in operations(graph):
        if has(node, Trait.GROUPED_MATMUL) and list(map(ndim, node.all_input_nodes)) == [2, 3, 1]:
            products[node.all_input_nodes[2]].append(node)
    regions = [region for each in products.items() if (region := _region(*each, sizes))]
    while True:
        users = {node for region in regions for node in (*region.weights, *products[region.offsets])}
        kept = [region for region in regions if all(users.issuperset(node.users) for node in region.weights)]
        if len(kept) == len(regions):
            return kept
        regions = kept


def _region(offsets: fx.Node, products: list[fx.Node], sizes: Sizes) -> ExpertRegion | None:
    chains = [_from_parameter(product.all_input_nodes[1], sizes) for product in products]
    ops, rows = _between(products), spec(products[0]).shape[0]
    rows_in = {product.all_input_nodes[0]: None for product in products}
    for node in ops:
        if node in products or producer(node) is not node:
            continue
        with_rows = _operands_with_first_dim(node, sizes)
        others = (each for each in node.all_input_nodes if with_rows is None or each not in with_rows)
        # Any other tensor's gradient would come from the tokens of other ranks.
        if with_rows is None or any(facts(each).spec or not has(node, Trait.RESHAPE) for each in others):
            return None
        rows_in |= dict.fromkeys(with_rows)
    if not all(chains) or any(spec(each).shape[0] != rows for each in rows_in):
        return None
    weights = list(dict.fromkeys(node for chain in chains for node in chain))
    return ExpertRegion(offsets, ops, [each for each in rows_in if each not in ops], weights)


def _between(products: list[fx.Node]) -> list[fx.Node]:
    """The products, and the ops on a path from one of them to another, each with all of its results."""
    after, node = dict.fromkeys(products[:1]), products[0]
    while node is not products[-1]:
        if (node := node.next) in products or not after.keys().isdisjoint(node.all_input_nodes):
            after[node] = None
    found = set(products)
    for node in reversed(after):
        if not found.isdisjoint(node.users):
            found.add(node)
    return [node for node in after if producer(node) in found]


def _from_parameter(weight: fx.Node, sizes: Sizes) -> list[fx.Node]:
    """Empty unless the weight is a parameter, with the experts along its first dimension."""
    if facts(weight).parameter:
        return [weight]
    is_plain = (has(weight, Trait.PERMUTE) or op_name(weight) == "to") and len(weight.all_input_nodes) == 1
    before = _from_parameter(weight.all_input_nodes[0], sizes) if is_plain else []
    return [*before, weight] if before and _operands_with_first_dim(weight, sizes) else []


def _operands_with_first_dim(node: fx.Node, sizes: Sizes) -> list[fx.Node] | None:
    """`None` unless the op keeps the entries along its results' first dimension apart."""
    found: list[fx.Node] = []
    for result in [node] if facts(node).spec else node.users:
        layout = along(spec(result).shape, [0]) if ndim(result) else ()
        layouts = operand_layouts(OpCall(node, [result], sizes, sizes), layout) if layout else None
        if not layouts or any(
            own != layout or (ndim(each) != ndim(result) and not has(node, Trait.RESHAPE))
            for each, own in layouts.items()
        ):
            return None
        found = list(layouts)
    return found
