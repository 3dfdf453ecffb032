"""A capture cut into a plan's stages, with a name for everything that enters or leaves one."""

from collections.abc import Iterable, Mapping
from typing import Any

import sympy
from torch import fx, nn

from shardwright.core.errors import CaptureError, InputError
from shardwright.core.plan import Plan
from shardwright.export.whole_block_check import block_of
from shardwright.pipeline.module_assignment import assign
from shardwright.pipeline.recompute_instead_of_send import with_copies
from shardwright.pipeline.stage_contents import operands, partition
from shardwright.torch.batch import Batch
from shardwright.torch.capture import capture
from shardwright.torch.codegen.literals import identifier
from shardwright.torch.internals import arguments, leaf_paths
from shardwright.torch.model_state import Slot, evaluating, find_slots
from shardwright.torch.models.loading import Loaded
from shardwright.torch.models.losses import loss_of_kind
from shardwright.torch.nodes import op_name, spec
from shardwright.torch.program import ROWS, Lengths, LossFunction, Program, Spec, facts

Port = tuple[str, int]  # ("input", a position in the batch), or ("op", an index)


class Cut:
    def __init__(self, program: Program, plan: Plan) -> None:
        self.program, self.signature = program, program.signature
        self.graph = graph = with_copies(program.graph, plan.copied)
        self.assignment = assign(graph, [stage.modules for stage in plan.stages])
        self.ops = partition(graph, self.assignment, range(len(plan.stages))).ops
        self.received = [sorted(operands(graph, ops)) for ops in self.ops]
        self.sent = sorted({graph.loss}.union(*self.received))
        self.inputs: list[dict[str, Port]] = []
        self.outputs: list[dict[str, Port]] = []
        self.tensors: list[list[str]] = []
        self.keywords: dict[str, str] = {}  # what the model calls each input, where that is no identifier

    def spec(self, port: Port) -> Spec:
        return self.signature.inputs[port[1]] if port[0] == "input" else spec(self.program.nodes[port[1]])

    def sources(self, stage: int, *kinds: str) -> list[Any]:
        found = (facts(value).source for op in self.ops[stage] for value in self.program.nodes[op].all_input_nodes)
        return [source.key for source in found if source and source.kind in kinds]

    def conditions(self) -> list[sympy.Expr]:
        """Under which the model takes the captured path. A batch of one row is safe, although torch traces none."""
        return sorted((guard for guard in self.signature.guards if guard != (ROWS >= 2)), key=str)

    def batch_inputs(self, stage: int) -> set[int]:
        """Those that it reads, and those whose sizes it needs. The first stage checks all the sizes."""
        positions = set(self.sources(stage, "input"))
        shapes = [self.signature.inputs[at].shape for at in positions]
        shapes += [self.spec(("op", op)).shape for op in self.received[stage]]
        sizes = [*self.sources(stage, "size"), *(self.conditions() if stage == 0 else ())]
        for symbol in sorted({symbol for size in sizes for symbol in size.free_symbols}, key=str):
            if not any(symbol in shape for shape in shapes):
                positions.add(next(at for at, tensor in enumerate(self.signature.inputs) if symbol in tensor.shape))
                shapes = [*shapes, *(self.signature.inputs[at].shape for at in positions)]
        return positions

    def steps(self, stage: int, with_dropout: bool) -> list[Any]:
        results = [op for op in self.sent if self.assignment[op] == stage]
        return _steps(self.program, self.ops[stage], self.received[stage], results, with_dropout)


def _steps(
    program: Program, ops: Iterable[int], received: Iterable[int], results: Iterable[int], with_dropout: bool
) -> list[Any]:
    """Compares equal for ops that compute the same."""
    numbers: dict[fx.Node, Any] = {program.nodes[op]: ("received", position) for position, op in enumerate(received)}

    def number(node: fx.Node) -> Any:
        return numbers[node] if node in numbers else str(facts(node).source)

    steps: list[Any] = []
    for node in (program.nodes[op] for op in ops):
        # Attention lays its result out otherwise without dropout, and torch leaves out a needless `contiguous`.
        if (is_dropout(node) and not with_dropout) or op_name(node) == "contiguous":
            numbers[node] = number(node.all_input_nodes[0])
            continue
        named = arguments(node) or {"args": node.args, **node.kwargs}
        named |= {"dropout_p": 0.0} if "dropout_p" in named and not with_dropout else {}
        numbers[node] = len(steps)
        steps.append((op_name(node), repr(fx.map_arg(named, number)), facts(node).mode))
    return [*steps, *(number(program.nodes[op]) for op in results)]


def _differ_beyond_dropout(training: Program, evaluation: Program) -> bool:
    first, second = (
        _steps(program, range(len(program.nodes)), (), [program.graph.loss], with_dropout=program is evaluation)
        for program in (training, evaluation)
    )
    return first != second


def is_dropout(node: fx.Node) -> bool:
    return op_name(node) in ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")


def cut_in_both_modes(plan: Plan, loaded: Loaded) -> list[Cut]:
    """In training and, if more than dropout differs, in eval mode. The stages take and return the same in both."""
    model, loss, batch = loaded.model, loss_of_kind(plan.model.loss, loaded.loss), Batch.of(loaded.example)
    batch = batch.resized(2, batch.may_be_batched) if batch.rows == 1 and plan.workload.batch > 1 else batch
    lengths = {  # of tokens, masks and sequences of vectors. Symbolic image sizes can take minutes to trace.
        (position, dim)
        for position, tensor in enumerate(batch.tensors)
        for dim in range(1, tensor.ndim)
        if tensor.shape[dim] > 1 and (not tensor.is_floating_point() or (dim, tensor.ndim) == (1, 3))
    }
    model = model if model.training else model.train()  # a training model's frozen modules stay in eval mode
    training = Cut(_traced(model, loss, batch, lengths), plan)
    with evaluating(model):
        program = _traced(model, loss, batch, lengths)
    cuts = [training, Cut(program, plan)] if _differ_beyond_dropout(training.program, program) else [training]

    def interface(cut: Cut) -> Any:
        tensors = [cut.spec(("op", op)) for op in cut.sent]
        forms = [(cut.signature.traced.shape(tensor.shape), tensor.dtype) for tensor in tensors]
        return forms, [cut.assignment[op] for op in cut.sent], [list(map(cut.sent.index, ops)) for ops in cut.received]

    if interface(training) != interface(cuts[-1]):
        raise CaptureError(
            "Different values cross this plan's cuts in training and in eval mode, so its stages cannot serve both. "
            "Move the cuts with --stages, so that what only one mode computes stays within a stage."
        )
    keywords = leaf_paths(loaded.example)
    names: dict[Port, str] = {}
    for position, words in enumerate(keywords):
        names["input", position] = identifier(words, names.values())
    for number, op in enumerate(training.sent):
        own = training.graph.ops[op]
        place = (block_of(own.module) if own.parameters == () else None) or own.module
        words = (
            f"{plan.model.loss if plan.model.loss == 'stand-in' else ''} loss"
            if op == training.graph.loss
            else f"{place} {own.kind}"
        )
        names["sent", number] = identifier(words, names.values())
    tensors = _tensors(plan, cuts, find_slots(model))
    for cut in cuts:
        cut.tensors = tensors
        cut.keywords = {names["input", position]: words for position, words in enumerate(keywords)}
        for stage, received in enumerate(cut.received):
            positions = sorted(training.batch_inputs(stage) | cuts[-1].batch_inputs(stage))
            cut.inputs.append({names["sent", cut.sent.index(op)]: ("op", op) for op in received})
            cut.inputs[-1] |= {names["input", position]: ("input", position) for position in positions}
            made = (op for op in cut.sent if cut.assignment[op] == stage)
            cut.outputs.append({names["sent", cut.sent.index(op)]: ("op", op) for op in made})
    return cuts


def _tensors(plan: Plan, cuts: Iterable[Cut], slots: Mapping[str, Slot]) -> list[list[str]]:
    """Each stage's, under all their names. Together they make the model's state dict."""
    held = [set(stage.parameters).difference(plan.copied) for stage in plan.stages]
    for cut in cuts:
        for stage, names in enumerate(held):
            names.update(cut.sources(stage, "parameter", "buffer", "attribute"))
    unknown = set().union(*held) - slots.keys()
    if unknown:
        raise InputError(f"The plan lists the parameter {min(unknown)}, which the model does not have.")
    held[0] |= {name for name, slot in slots.items() if slot.kind != "attribute"}.difference(*held)
    return [[place.path for name, slot in slots.items() if name in names for place in slot.places] for names in held]


def _traced(model: nn.Module, loss: LossFunction, batch: Batch, lengths: Lengths) -> Program:
    program = capture(model, loss, batch, lengths)
    for call in program.opaque_calls:
        raise CaptureError(f"Generated code cannot make an opaque call ({call.description}). Train with parallelize.")
    return program
