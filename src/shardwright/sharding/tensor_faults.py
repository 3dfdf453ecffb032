"""Faults in the spec that the rules give each tensor, such as a wrong rank or a size that does not divide."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, partial
from math import gcd

from shardwright.core.check_findings import Finding, Severity
from shardwright.core.errors import suggestion
from shardwright.core.mesh import Mesh
from shardwright.core.names import abridge, size_text
from shardwright.core.partition_specs import DATA_AXES, Spec, axes_of, names_in, padded, parse_axes, shard_largest_dim
from shardwright.core.sharding_rules import Rules
from shardwright.sharding.finding_text import cite, either, names, remedy, sized, spelled, subject, unnumbered
from shardwright.sharding.rule_matching import Match

# Replicated layers are worth a warning if each is this large and together they are this share of the model.
LARGE_BYTES, LARGE_SHARE = 2**20, 0.01

Shape = tuple[int, ...]
Group = Sequence[Match]  # tensors that differ only in their layer numbers
Faults = Iterator[tuple[str, Severity, str]]


class TensorFaults:
    def __init__(
        self, groups: Sequence[Group], rules: Rules, mesh: Mesh, total_bytes: int, derived: Mapping[str, Spec]
    ) -> None:
        self.groups, self.rules, self.mesh, self.total_bytes = groups, rules, mesh, total_bytes
        self.derived = derived
        self.axes_of = cache(axes_of)
        used = Counter(axis for group in groups for axis in self.axes_of(group[0].spec or ()))
        splitting = [axis for axis, size in mesh.items() if size > 1 and (used[axis] or axis not in DATA_AXES)]
        self.splitting = sorted(splitting, key=lambda axis: -used[axis])
        self.kinds = Counter(unnumbered(group[0].tensor.name) for group in groups)
        self.patterns = {rule.pattern for rule in rules.rules}
        self.citation = cache(partial(cite, rules))
        self.split = cache(self._split)
        self.working_sizes = cache(self._working_sizes)

    def __iter__(self) -> Iterator[Finding]:
        alike: dict[tuple[str, Severity, str, Shape], list[Match]] = defaultdict(list)
        sound: set[tuple[Shape, Spec | None]] = set()
        for group in self.groups:
            shape, spec = group[0].tensor.shape, group[0].spec
            tests = (self._unmatched,) if spec is None else (self._repeated_axes, self._rank, self._indivisible)
            faults = [] if (shape, spec) in sound else [fault for test in tests for fault in test(group)]
            if not faults:
                sound.add((shape, spec))
            if spec is not None:
                faults += self._large_replicated(group)
            for code, severity, problem in faults:
                alike[code, severity, problem, shape] += group
        for (code, severity, problem, _), members in alike.items():
            yield Finding(code, severity, names(members), f"{subject(members)}: {problem}")
        yield from self._unknown_axes()

    def _unknown_axes(self) -> Iterator[Finding]:
        users: dict[str, list[Match]] = defaultdict(list)
        for group in self.groups:
            for axis in dict.fromkeys(self.axes_of(group[0].spec or ())):
                if axis not in self.mesh:
                    users[axis] += group
        for axis, members in users.items():
            winners = sorted({index for match in members for index in match.winners})
            if self.rules.match == "logical":
                winners = [index for index in winners if axis in names_in(self.rules.rules[index].spec)]
            more = f" (as do {len(winners) - 1} more)" if len(winners) > 1 else ""
            message = (
                f"{abridge(names(members))}: {cite(self.rules, winners[:1])} uses {axis}{more}, which the mesh lacks."
                f"{suggestion(axis, self.mesh)} Use {either(list(self.mesh))}, or add {axis}=1 to the mesh."
            )
            yield Finding("unknown-axis", "error", names(members), message)

    def _unmatched(self, group: Group) -> Faults:
        tensor = group[0].tensor
        spec = self.derived.get(tensor.name, self.split(tensor.shape) if len(tensor.shape) > 1 else None)
        fix = self._remedy(group, spec or None, "Add the rule")
        if self.rules.match != "window" and self.patterns.intersection(tensor.axes or ()):
            fix = "The rules name its logical axes, so pass --match logical (Rules.from_logical in Python)"
        yield "unmatched", "error", f"no rule matches. {fix}."

    def _repeated_axes(self, group: Group) -> Faults:
        for axis, count in Counter(axes_of(group[0].spec or ())).items():
            if count > 1:
                problem = f"{self._cite(group)} uses {axis} {count} times, but an axis can split only one dimension."
                yield "repeated-axis", "error", f"{problem} Use {spelled(_once_each(group[0].spec or ()))}."

    def _rank(self, group: Group) -> Faults:
        shape, spec, meant = group[0].tensor.shape, group[0].spec or (), self._meant(group[0])
        if len(spec) == len(shape):
            return
        problem = f"{self._cite(group)} has a spec of length {len(spec)} for a tensor of rank {len(shape)}"
        as_written = spelled(padded(spec, len(shape)))
        if len(spec) > len(shape):
            yield "rank", "error", f"{problem}. {self._remedy(group, meant)}."
        elif meant != spec:
            dim = next(dim for dim, axes in enumerate(spec) if axes)
            problem += f", so {spelled(spec[dim])} lands on dimension {dim}, of size {shape[dim]}"
            yield "rank", "error", f"{problem}. {self._remedy(group, meant)}. If it is meant, write {as_written}."
        elif may_be_misaligned(spec, shape):
            stacked = spelled(_right_aligned(spec, len(shape)))
            yield "rank", "warning", f"{problem}. For its last dimensions, use {stacked}; for its first, {as_written}."

    def _indivisible(self, group: Group) -> Faults:
        for dim, (size, axes) in enumerate(zip(group[0].tensor.shape, self._meant(group[0]), strict=False)):
            if size % (parts := self.mesh.degree(*names_in(axes))):
                dividers = [axis for axis in names_in(axes) if self.mesh.degree(axis) > 1]
                over = sized(dividers, self.mesh)
                problem = f"{self._cite(group)} splits dimension {dim}, but {size} is not a multiple of {over}."
                options = [f"{axis}={either(sizes)}" for axis in dividers if (sizes := self.working_sizes(axis))]
                resize = f"Use {'; or '.join(options)}, which suits every tensor; or pad" if options else "Pad"
                yield "indivisible", "error", f"{problem} {resize} it to {size + -size % parts}; or replicate it."

    def _large_replicated(self, group: Group) -> Faults:
        tensor, size_bytes = group[0].tensor, sum(m.tensor.size_bytes for m in group if not m.tensor.tied_to)
        large = tensor.size_bytes >= LARGE_BYTES and size_bytes >= LARGE_SHARE * self.total_bytes
        if large and self.splitting and all(self.mesh.get(axis) == 1 for axis in axes_of(group[0].spec or ())):
            share = f"{size_text(size_bytes)}, {size_bytes / self.total_bytes:.0%} of the model"
            pad = f"Pad a dimension to a multiple of {self.mesh[self.splitting[0]]} and split it"
            split = self.derived.get(tensor.name) or self.split(tensor.shape)
            fix = self._remedy(group, split) if split else pad
            yield "large-replicated", "warning", f"{self._cite(group)} leaves {share}, on every device. {fix}."

    def _cite(self, group: Group) -> str:
        return self.citation(group[0].winners)

    def _remedy(self, group: Group, spec: Spec | None, add: str = "Put this rule first:") -> str:
        return remedy(self.rules, group, spec, add, every_layer=self.kinds[unnumbered(group[0].tensor.name)] == 1)

    def _meant(self, match: Match) -> Spec:
        """The spec that was probably intended, where the one written has the wrong length."""
        shape, spec = match.tensor.shape, match.spec or ()
        if len(spec) > len(shape):
            trimmed = (spec[: len(shape)], spec[len(spec) - len(shape) :])
            kept = [option for option in trimmed if axes_of(option) == axes_of(spec)]
            return next((option for option in (*kept, *trimmed) if self._divides(shape, option)), (None,) * len(shape))
        if len(spec) == len(shape) or not any(spec):
            return spec
        shifted = _right_aligned(spec, len(shape))
        behind_ones = set(shape[: len(shape) - len(spec)]) == {1}
        # A matrix's spec that has met a convolution's kernel.
        on_window = len(shape) > 3 and len(spec) > 1 and not self._divides(shape, spec)
        return shifted if behind_ones or (on_window and self._divides(shape, shifted)) else spec

    def _divides(self, shape: Shape, spec: Spec) -> bool:
        return all(size % self.mesh.degree(*names_in(axes)) == 0 for size, axes in zip(shape, spec, strict=False))

    def _working_sizes(self, axis: str) -> list[int]:
        """The first few sizes at which the axis divides all that it splits, if the other axes stay as they are."""
        common = 0
        for match, *_ in self.groups:
            for size, axes in zip(match.tensor.shape, self._meant(match), strict=False):
                if axis in names_in(axes):
                    left, rest = divmod(size, self.mesh.degree(*names_in(axes)) // self.mesh[axis])
                    if rest:
                        return []
                    common = gcd(common, left)
        return [size for size in range(1, min(common, 2**14) + 1) if common % size == 0][:12]

    def _split(self, shape: Shape) -> Spec | None:
        """A spec that shards the largest dimension that it can, over the most used axis that divides one."""
        return next(filter(None, (shard_largest_dim(shape, axis, self.mesh) for axis in self.splitting)), None)


def tied_apart(matches: Sequence[Match], rules: Rules) -> Iterator[Finding]:
    """Finds tied tensors that the rules give different specs."""
    tied = [match for match in matches if match.tensor.tied_to and match.spec is not None]
    by_name = {match.tensor.name: match for match in matches} if tied else {}
    for match in tied:
        first = by_name.get(match.tensor.tied_to or "", match)
        own, its = (padded(each.spec or (), len(match.tensor.shape)) for each in (match, first))
        if first.spec is not None and own != its:
            message = (
                f"{subject([match])} is tied to {first.tensor.name}, but {cite(rules, match.winners)} gives it "
                f"{spelled(own)} and the other has {spelled(its)}. One array has one split. "
                f"{remedy(rules, [match], its, 'Put this rule first:', every_layer=False)}."
            )
            yield Finding("tied-apart", "warning", names([first, match]), message)


def may_be_misaligned(spec: Spec, shape: Shape) -> bool:
    """Whether a short spec may be meant for the last dimensions, behind stacked layers or a convolution's window.

    Whoever spells out a trailing `None` means to cover every dimension. A matrix's spec is suspect unless the tensor
    begins with its largest dimension, as `[width, heads, head width]` and PyTorch's convolutions do.
    """
    if not any(spec) or len(spec) >= len(shape):
        return False
    return spec[-1] is None or (len(spec) == 2 and max(shape[:-2]) < max(shape[-2:]))


def _right_aligned(spec: Spec, rank: int) -> Spec:
    return (None,) * (rank - len(spec)) + spec


def _once_each(spec: Spec) -> Spec:
    return tuple(
        parse_axes([axis for axis in dict.fromkeys(names_in(axes)) if axis not in axes_of(spec[:dim])])
        for dim, axes in enumerate(spec)
    )
