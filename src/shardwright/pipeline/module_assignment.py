"""Assigns each op to a stage from a plan's lists of modules, and makes those lists from an assignment.

A plan names module calls, not ops, so that it holds for every capture of the model: other lengths, eval mode, another
device, another version of torch. The rule is that a stage takes over when a call that it lists begins. Ops between
listed calls (a residual sum, an activation) stay with what ran before them, as far as their operands and users allow.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence

from shardwright.core.errors import InputError, suggestion
from shardwright.core.graph import Call, Graph, Op
from shardwright.pipeline.stage_contents import Assignment


def assign(graph: Graph, modules: Sequence[Sequence[str]]) -> Assignment:
    """The stage of each op, given the modules that each stage lists."""
    listed = _listed_calls(graph, modules)
    wish: dict[int, int] = {}
    pinned: set[int] = set()
    begun: set[Call] = set()
    latest: Call | None = None
    for index, op in enumerate(graph.ops):
        if op.rematerialized:
            continue
        inside = [call for call in op.calls if call in listed]
        if inside and (inside[-1] not in begun or op.parameters):
            latest = inside[-1]
        begun.update(inside)
        wish[index] = 0 if latest is None else listed[latest]
        if inside and inside[-1] == latest:
            pinned.add(index)

    ceiling = dict.fromkeys(wish, len(modules) - 1)
    for index in reversed(wish):
        if index in pinned:
            ceiling[index] = wish[index]
        for operand in graph.ops[index].inputs:
            if operand in ceiling:
                ceiling[operand] = min(ceiling[operand], ceiling[index])

    stage_of: dict[int, int] = {}
    for index in wish:
        op = graph.ops[index]
        operands = [operand for operand in op.inputs if operand in stage_of]
        floor = max((stage_of[operand] for operand in operands), default=0)
        if floor > ceiling[index] and index in pinned:
            source = graph.ops[max(operands, key=stage_of.__getitem__)]
            raise InputError(
                f"Stage {wish[index]} runs {_place(op)}, which needs a result of {_place(source)} from the later "
                f"stage {floor}. List the stages in dependency order."
            )
        stage_of[index] = max(floor, min(wish[index], ceiling[index]))
    _require_separable(graph, stage_of)
    return tuple(stage_of.get(index) for index in range(len(graph.ops)))


def list_modules(graph: Graph, assignment: Assignment, stages: int) -> list[tuple[str, ...]]:
    """The fewest calls from which `assign` finds this contiguous assignment again."""
    spans: dict[Call, set[int]] = defaultdict(set)
    placed = [(op, stage) for op, stage in zip(graph.ops, assignment, strict=True) if stage is not None]
    for op, stage in placed:
        for call in op.calls:
            spans[call].add(stage)
    modules: list[dict[str, None]] = [{} for _ in range(stages)]
    for op, stage in placed:
        whole = next((call for call in op.calls if len(spans[call]) == 1), None)
        if whole is not None:
            modules[stage][str(whole)] = None
        elif op.calls and not modules[stage]:  # the stage opens with a module's own ops, and ends within it
            modules[stage][str(op.calls[-1])] = None
    return [tuple(names) for names in modules]


def require_known(modules: Sequence[Sequence[str]], known: Collection[str]) -> None:
    for stage, names in enumerate(modules):
        for name in names:
            if not name or _parse(name, known)[0] not in known:
                raise InputError(
                    f"Stage {stage} lists {name!r}, but the model has no such module.{suggestion(name, known)}"
                )


def _parse(name: str, known: Collection[str]) -> tuple[str, int | None]:
    numbered = re.fullmatch(r"(.+)@([1-9][0-9]{0,8})", name, re.DOTALL)
    return (numbered[1], int(numbered[2])) if numbered and name not in known else (name, None)


def _listed_calls(graph: Graph, modules: Sequence[Sequence[str]]) -> dict[Call, int]:
    """A module that is listed again, or as `name@2`, means its next call. A container stands for its members.

    All the names of one module mean the same.
    """
    called = {call.path for op in graph.ops for call in op.calls}
    tied = (alias for parameter in graph.parameters.values() for alias in parameter.aliases)
    known = {*graph.modules, *graph.parameters, *tied, *called}
    require_known(modules, known)
    listings: Counter[str] = Counter()
    listed: dict[Call, int] = {}
    containers: list[tuple[Call, int]] = []
    for stage, names in enumerate(modules):
        for name in names:
            path, number = _parse(name, known)
            path = graph.module_aliases.get(path, path)
            listings[path] = number or listings[path] + 1
            call = Call(path, listings[path])
            if listed.setdefault(call, stage) != stage:
                raise InputError(f"Stages {listed[call]} and {stage} both list {name!r}.")
            if path not in called:
                containers.append((call, stage))
    for container, stage in sorted(containers, key=lambda entry: -len(entry[0].path)):
        for op in graph.ops:
            member = next((call for call in op.calls if call.path.startswith(container.path + ".")), None)
            if member is not None and member.number == container.number:
                listed.setdefault(member, stage)
    return listed


def _require_separable(graph: Graph, stage_of: dict[int, int]) -> None:
    keeper: dict[str, int] = {}
    for index, stage in stage_of.items():
        op = graph.ops[index]
        for name in op.updates:
            if keeper.setdefault(name, stage) != stage:
                raise InputError(
                    f"The forward pass changes {name}, so all its uses must be in one stage, "
                    f"but they are in stages {keeper[name]} and {stage}. Move the cut."
                )
        for operand in op.inputs:
            if stage_of.get(operand, stage) != stage and not graph.ops[operand].sendable:
                raise InputError(
                    f"Stage {stage} needs a result of {_place(graph.ops[operand])} whose size or layout only "
                    f"stage {stage_of[operand]} can know. Move the cut."
                )


def _place(op: Op) -> str:
    return str(op.calls[-1]) if op.calls else f"the model's own {op.kind}"
