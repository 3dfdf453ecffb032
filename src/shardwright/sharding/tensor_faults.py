"""Faults in what the rules give each tensor."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from math import gcd

from shardwright.core.errors import suggestion
from shardwright.core.findings import Finding, Severity
from shardwright.core.names import size_text
from shardwright.core.rules import Rules
from shardwright.core.specs import DATA_AXES, Mesh, Spec, axes_of, names_in, padded, ways
from shardwright.sharding.matching import Match
from shardwright.sharding.wording import any_layer, cite, either, names, spelled, subject

# Replicated layers are worth a warning if each is this large and together they are this share of the model.
LARGE_BYTES, LARGE_SHARE = 2**20, 0.01
Shape = tuple[int, ...]


class TensorFaults:
    def __init__(self, groups: Sequence[list[Match]], rules: Rules, mesh: Mesh, total_bytes: int) -> None:
        self.groups, self.rules, self.mesh, self.total_bytes = groups, rules, mesh, total_bytes
        used = Counter(axis for group in groups for axis in axes_of(group[0].spec or ()))
        splitting = [axis for axis, size in mesh.items() if size > 1 and (used[axis] or axis not in DATA_AXES)]
        self.splitting = sorted(splitting, key=lambda axis: -used[axis])
        # A size for one axis is a fix only if it divides what is left of every dimension that the axis splits.
        self.room = dict.fromkeys(mesh, 0)
        for match in (group[0] for group in groups):
            for size, axes in zip(match.tensor.shape, self._meant(match), strict=False):
                for axis in self.room.keys() & names_in(axes):
                    left, rest = divmod(size, ways(axes, mesh) // mesh[axis])
                    self.room[axis] = gcd(self.room[axis], left)
                    if rest:
                        del self.room[axis]
        self.divisors = cache(_divisors)

    def __iter__(self) -> Iterator[Finding]:
        for group in self.groups:
            for code, severity, problem in self._faults(group):
                yield Finding(code, severity, names(group), f"{subject(group)}: {problem}")

    def _faults(self, group: list[Match]) -> Iterator[tuple[str, Severity, str]]:
        match = group[0]
        shape, spec, rule = match.tensor.shape, match.spec, cite(self.rules, match.winners)
        if spec is None:
            yield "unmatched", "error", f"no rule matches. Add {self._new_rule(match)}."
            return
        counts = Counter(axes_of(spec))
        for axis, count in counts.items():
            if axis not in self.mesh:
                known = f"Use {either(list(self.mesh))}, or add {axis} to the mesh."
                yield (
                    "unknown-axis",
                    "error",
                    f"{rule} uses {axis}, which the mesh lacks.{suggestion(axis, self.mesh)} {known}",
                )
            if count > 1:
                fix = spelled(_once_each(spec))
                yield (
                    "repeated-axis",
                    "error",
                    f"{rule} uses {axis} {count} times, but an axis can split only one dimension. Use {fix}.",
                )
        meant = self._meant(match)
        if len(spec) > len(shape):
            yield (
                "rank",
                "error",
                f"{rule} has {len(spec)} entries for {len(shape)} dimensions. Give these a rule with {spelled(meant)}.",
            )
        elif meant != spec:
            dim = next(dim for dim, axes in enumerate(spec) if axes)
            yield (
                "rank",
                "error",
                (
                    f"{rule} has {len(spec)} entries for {len(shape)} dimensions, so {spelled(spec[dim])} lands on dimension {dim}, of "
                    f"size {shape[dim]}. Use {spelled(meant)}, or {spelled(padded(spec, len(shape)))} if that is meant."
                ),
            )
        elif counts and len(spec) < len(shape) and spec[-1] is None:
            yield (
                "rank",
                "warning",
                (
                    f"{rule} spells out {len(spec)} dimensions, but there are {len(shape)}. If the first is a stack of "
                    f"layers, use {spelled(_right_aligned(spec, len(shape)))}; if not, {spelled(padded(spec, len(shape)))}."
                ),
            )
        for dim, (size, axes) in enumerate(zip(shape, meant, strict=False)):
            if size % ways(axes, self.mesh):
                yield (
                    "indivisible",
                    "error",
                    f"{rule} splits dimension {dim}, {self._indivisible(size, names_in(axes))}",
                )
        size_bytes = len(group) * match.tensor.size_bytes
        large = match.tensor.size_bytes >= LARGE_BYTES and size_bytes >= LARGE_SHARE * self.total_bytes
        if large and self.splitting and all(self.mesh.get(axis) == 1 for axis in counts) and not match.tensor.tied_to:
            split = self._split(shape)
            fix = (
                f"Use {spelled(split)}."
                if split
                else f"Pad a dimension to a multiple of {self.mesh[self.splitting[0]]} and split it."
            )
            yield (
                "large-replicated",
                "warning",
                (
                    f"{rule} leaves {size_text(size_bytes)}, {size_bytes / self.total_bytes:.0%} of the model, on every device. {fix}"
                ),
            )

    def _meant(self, match: Match) -> Spec:
        """The spec that was probably intended, where the one written has the wrong length."""
        shape, spec = match.tensor.shape, match.spec or ()
        if len(spec) > len(shape):
            splits = [axes for axes in spec if axes]
            trimmed = (spec[: len(shape)], spec[len(spec) - len(shape) :])
            kept = [option for option in trimmed if [axes for axes in option if axes] == splits]
            return next((option for option in (*kept, *trimmed) if self._divides(shape, option)), (None,) * len(shape))
        if len(spec) == len(shape) or not any(spec):
            return spec
        shifted = _right_aligned(spec, len(shape))
        behind_ones = set(shape[: len(shape) - len(spec)]) == {1}
        only_shifted_works = len(spec) > 1 and not self._divides(shape, spec) and self._divides(shape, shifted)
        return shifted if behind_ones or (only_shifted_works and len(shape) > 3) else spec

    def _divides(self, shape: Shape, spec: Spec) -> bool:
        return all(size % ways(axes, self.mesh) == 0 for size, axes in zip(shape, spec, strict=False))

    def _indivisible(self, size: int, axes: Sequence[str]) -> str:
        parts, known = ways(tuple(axes), self.mesh), [axis for axis in axes if self.mesh.get(axis, 1) > 1]
        options = [f"{axis}={either(self.divisors(self.room[axis]))}" for axis in known if axis in self.room]
        resize = f"Use {'; or '.join(options)}, which suits every tensor; or pad" if options else "Pad"
        over = " x ".join(f"{axis}={self.mesh[axis]}" for axis in known)
        return f"but {size} is not a multiple of {over}. {resize} it to {size + -size % parts}; or replicate it."

    def _split(self, shape: Shape) -> Spec | None:
        """A spec that splits the largest dimension that it can."""
        for axis in self.splitting:
            dims = [dim for dim, size in enumerate(shape) if size % self.mesh[axis] == 0]
            if dims:
                best = max(dims, key=lambda dim: (shape[dim], dim))
                return tuple(axis if dim == best else None for dim in range(len(shape)))
        return None

    def _new_rule(self, match: Match) -> str:
        tensor = match.tensor
        spec = self._split(tensor.shape) if len(tensor.shape) > 1 else None
        if self.rules.match == "specs":
            return f"a spec such as {spelled(spec)} for each"
        pattern = [any_layer(component) for component in tensor.path]
        rule = [pattern if self.rules.match == "window" else f"^{'/'.join(pattern)}$", spec]
        return f"a rule such as {spelled(rule)}"


def _right_aligned(spec: Spec, rank: int) -> Spec:
    return (None,) * (rank - len(spec)) + spec


def _once_each(spec: Spec) -> list[object]:
    seen: set[str] = set()
    result: list[object] = []
    for axes in spec:
        fresh = [axis for axis in dict.fromkeys(names_in(axes)) if axis not in seen]
        seen.update(fresh)
        result.append(fresh if len(fresh) > 1 else next(iter(fresh), None))
    return result


def _divisors(number: int) -> list[int]:
    """The smallest dozen, of those that a mesh could have."""
    return [divisor for divisor in range(1, min(number, 2**14) + 1) if number % divisor == 0][:12]
