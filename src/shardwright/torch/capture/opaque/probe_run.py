"""One run of the loss on made-up values, which watches each opaque call."""

import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from shardwright.core.errors import CaptureError
from shardwright.torch.batch import Batch
from shardwright.torch.capture.fake_tensors import standing_in
from shardwright.torch.capture.opaque.arguments import arguments_of, sizes_of
from shardwright.torch.capture.opaque.call_costs import PassMeter, probed_cost
from shardwright.torch.capture.opaque.call_sites import WHOLE_LOSS, Invocation, OpaqueSites, Site, WidenError, call_loss
from shardwright.torch.capture.opaque.independence import Finding, Trial
from shardwright.torch.capture.opaque.kernel_log import KernelLog, LoggingReads, written_tensors
from shardwright.torch.capture.opaque.made_up_values import MadeUpValues, made_up, tensors_in, wider
from shardwright.torch.capture.opaque.result_shapes import Observed
from shardwright.torch.capture.python.bytecode_tracer import Tracer
from shardwright.torch.capture.python.writes import Write
from shardwright.torch.capture.unsupported_constructs import backward_graph, not_a_parameter
from shardwright.torch.device_redirection import CudaMeaning
from shardwright.torch.frozen_models import trained_model
from shardwright.torch.guards import same
from shardwright.torch.internals import (
    KernelHandler,
    as_if_exporting,
    custom_function,
    has_gradient_hooks,
    has_values,
    in_place_version,
    is_collective,
    tree_flatten,
    tree_unflatten,
)
from shardwright.torch.kernels.opaque_call import Arguments, ChangedContainerError, blanked
from shardwright.torch.model_state import Slot
from shardwright.torch.program import LossFunction, ProbedCost
from shardwright.torch.randomness import FixedRandomness, seeded


class Subject(NamedTuple):
    """What is being captured."""

    model: nn.Module  # with any frozen models
    slots: Mapping[str, Slot]
    loss: LossFunction
    device: torch.device
    sites: OpaqueSites


@dataclass
class ProbedCall:
    site: Site
    callers: list[Site]  # from the innermost outwards
    modules: list[nn.Module]  # among its arguments
    given: Arguments
    tracer: Tracer
    log: KernelLog
    returned: Arguments = field(init=False)  # with blanks
    results: list[Tensor] = field(init=False)  # and after them the arguments that it has `overwritten`
    overwritten: tuple[int, ...] = ()
    writes: list[Write] = field(default_factory=list)
    generators: list[Any] = field(default_factory=list)  # that it has drawn from
    foreign_tensors: list[Tensor] = field(default_factory=list)  # that it has changed, and are not the model's
    has_own_backward: bool = False  # an autograd function of the user's, which may run autograd again
    cost: ProbedCost | None = None
    finding: Finding | None = None
    only_caches: bool = False  # made again, it writes nothing more, and returns the same

    @property
    def observed(self) -> Observed:
        return Observed(sizes_of(self.given), [tuple(result.shape) for result in self.results])

    def widened(self) -> WidenError:
        return WidenError(self.site, self.callers)


Experiment = Callable[["ProbeRun", ProbedCall, Callable[[Arguments], list[Tensor]]], None]


class ProbeRun:
    """The model's weights are not read, and it is left as it was, with all else that the loss can reach.

    If it `measures`, each call's backward pass runs too. `experiment` may run a call again, on other arguments.
    """

    def __init__(
        self,
        subject: Subject,
        computes: bool,
        measures: bool,
        widened: bool = False,
        experiment: Experiment | None = None,
        seed: int = 0,
    ) -> None:
        self.seed = seed
        self.subject, self.measures, self.widened, self.experiment = subject, measures, widened, experiment
        self.values, self.cuda = MadeUpValues(subject.device, computes), CudaMeaning(subject.device)
        self.calls: list[ProbedCall] = []
        self.running: ProbedCall | None = None  # after a failure, the call that it was in
        self.tracer = Tracer(trained_model(subject.model), subject.loss)
        self.stand_ins: dict[str, Tensor] = {}
        self._names: dict[torch.UntypedStorage, str] = {}
        self.log = KernelLog(self._names)  # of the code outside the opaque calls
        self._observers: Sequence[Callable[..., None]] = [self.log.note]
        self._made: WeakSet[torch.UntypedStorage] = WeakSet()  # in this run
        self._aliased: WeakKeyDictionary[Any, ProbedCall] = WeakKeyDictionary()  # memory under two names
        self._backups: dict[int, tuple[Tensor, Tensor]] = {}

    @contextmanager
    def having_run(self, batch: Batch) -> Iterator[list[Write]]:
        """Yields what the run had written. That is undone, but the stand-ins are still in the model."""
        model, slots, loss, device, sites = self.subject
        tensors = [self._own_copy(tensor) for tensor in batch.tensors]
        stand_in = partial(self.values.stand_in, widened=self.widened)
        with (
            standing_in(model, slots, stand_in),
            sites.intercepted(self._call),
            seeded(device.type == "cuda", self.seed),
        ):
            self.stand_ins = {name: slot.get() for name, slot in slots.items()}
            self._names.update((tensor.untyped_storage(), name) for name, tensor in self.stand_ins.items())
            self._trained = {name for name, tensor in self.stand_ins.items() if tensor.requires_grad}
            try:
                with ExitStack() as modes:
                    modes.enter_context(torch.autocast(device.type, enabled=False) if self.widened else nullcontext())
                    for mode in torch.enable_grad(), _dropping_saved(), KernelHandler(self._kernel), self.cuda:
                        modes.enter_context(mode)
                    modes.enter_context(torch.compiler.set_stance("force_eager"))
                    with as_if_exporting(True), self.tracer.following():
                        call_loss(loss, trained_model(model), batch.keywords(tensors))
                self._require_same_parameters()
                writes = list(self.tracer.reads.snapshots.writes())
            finally:
                for tracer in *(call.tracer for call in reversed(self.calls)), self.tracer:
                    tracer.reads.rewind()
                for tensor, before in reversed(self._backups.values()):
                    tensor.detach().copy_(before)
            yield writes

    def _own_copy(self, tensor: Tensor) -> Tensor:
        device, dtype = self.subject.device, wider(tensor.dtype) if self.widened else tensor.dtype
        if not has_values(tensor):
            tensor = made_up(torch.empty(tensor.shape, dtype=dtype, device="cpu"), "")
        copy = tensor.detach().to(device, dtype, copy=True)
        self._made.add(copy.untyped_storage())
        return copy

    def _require_same_parameters(self) -> None:
        for name, tensor in self.stand_ins.items():
            if tensor.requires_grad != (name in self._trained) and self.subject.slots[name].kind == "parameter":
                raise CaptureError(f"The forward pass freezes or thaws {name}. Do that between steps.")
            if tensor.untyped_storage() not in self._names and self.subject.slots[name].kind == "parameter":
                raise CaptureError(f"The forward pass assigns to {name}.data. Use copy_() under torch.no_grad().")

    def _kernel(self, op: Any, args: tuple, kwargs: dict) -> Any:
        if (generator := kwargs.get("generator")) is not None and self.running:
            kwargs = kwargs | {"generator": None}
            self.running.generators.append(generator)
        if is_collective(op):
            return self._collective(op, args, kwargs)
        for tensor in (written := written_tensors(op, args, kwargs)):
            self._back_up(tensor)
            if (
                not self.running
                and tensor.layout == torch.strided
                and (call := self._aliased.get(tensor.untyped_storage()))
            ):
                raise call.widened()
        result = self.values.run(op, args, kwargs)
        if not (written or getattr(op, "is_view", False)) or op is torch.ops.aten.lift_fresh.default:
            dense = (each for each in tensors_in(result) if each.layout == torch.strided)
            self._made.update(each.untyped_storage() for each in dense)
        for observe in self._observers:
            observe(op, args, kwargs, result)
        return result

    def _collective(self, op: Any, args: tuple, kwargs: dict) -> Any:
        """No other rank is making this run, so nothing is sent. In a step, all must come to it at the same point."""
        if not self.running or self.running.site != WHOLE_LOSS:
            raise WidenError(next(iter(self.subject.sites.reasons)), [WHOLE_LOSS])
        self.running.log.communicates = True
        return self.values.without_peers(op, args, kwargs)

    def _back_up(self, tensor: Tensor) -> None:
        """A tensor of the user's that is not the model's has no stand-in."""
        if tensor.layout == torch.strided and has_values(tensor) and self._is_foreign(tensor):
            self._backups.setdefault(id(tensor), (tensor, tensor.clone()))
            if self.running:
                self.running.foreign_tensors.append(tensor)

    def _call(self, invocation: Invocation) -> Any:
        with self.tracer.paused(), as_if_exporting(False):
            frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
            outer = arguments_of(invocation, self.tracer.reads.knows)
            own = {id(tensor): _apart_from_graph(tensor) for tensor in outer.tensors}
            given = outer.with_tensors([own[id(tensor)] for tensor in outer.tensors])
            objects = [leaf for leaf in given.leaves if not torch.is_tensor(leaf)]
            modules = [leaf for leaf in objects if isinstance(leaf, nn.Module)]
            tracer, log = Tracer(invocation.original, *objects), KernelLog(self._names, given.tensors)
            self.running = call = ProbedCall(
                invocation.site, self.subject.sites.around(frames), modules, given, tracer, log
            )
            self.calls.append(call)
            try:
                leaves = self._watch(call, invocation)
            finally:
                self._observers = [self.log.note]
            with torch.no_grad():
                for at in call.overwritten:
                    outer.tensors[at].copy_(given.tensors[at])
            self.running = None
            results = [_apart_from_graph(each) if torch.is_tensor(each) else each for each in leaves]
            self._note_aliases(
                call, zip(given.tensors, outer.tensors, strict=True), tensors_in(leaves), tensors_in(results)
            )
            return tree_unflatten(results, call.returned.tree)

    def _note_aliases(
        self, call: ProbedCall, arguments: Iterable[tuple[Tensor, Tensor]], made: list[Tensor], returned: list[Tensor]
    ) -> None:
        """Each argument comes as the call saw it and as its caller did, and so does each result."""
        for (inner, outer), (own, result) in product(arguments, zip(made, returned, strict=True)):
            if inner.layout == own.layout == torch.strided and inner.untyped_storage() is own.untyped_storage():
                self._aliased.update({outer.untyped_storage(): call, result.untyped_storage(): call})

    def _watch(self, call: ProbedCall, invocation: Invocation) -> list[Any]:
        """Makes the call, and returns the leaves of its result."""
        given, saved = call.given, list[Tensor]()
        states = [(in_place_version(tensor), tensor.untyped_storage()) for tensor in given.tensors]
        self._observers = [call.log.note, (forward := PassMeter(self._names)).observe]
        with _noting_saved(saved), LoggingReads(call.log), call.tracer.following():
            try:
                result = given.call(invocation.original)
            except ChangedContainerError:
                raise call.widened() from None
        self._observers = []
        call.writes, reads = list(call.tracer.reads.snapshots.writes()), call.tracer.reads
        call.generators += reads.drawn_from()
        returned = Arguments(*tree_flatten(result))
        changed = [
            (in_place_version(now) != version, now.untyped_storage() is not storage)
            for now, (version, storage) in zip(given.tensors, states, strict=True)
        ]
        call.overwritten = tuple(at for at, (in_place, _) in enumerate(changed) if in_place)
        call.returned = blanked(returned)
        call.results = [*returned.tensors, *(given.tensors[at] for at in call.overwritten)]
        hooked = any(has_gradient_hooks(tensor) for tensor in given.tensors)  # it would miss the tensor's other uses
        refrozen = any(self.stand_ins[name].requires_grad != (name in self._trained) for name in call.log.read)
        if call.site != WHOLE_LOSS and (
            hooked or any(new for _, new in changed) or (refrozen and torch.is_grad_enabled())
        ):
            raise call.widened()
        if self.measures:
            self._measure(call, forward, saved)
        if self.experiment:
            with _noting_saved([]):
                call.only_caches = bool(call.writes) and self.values.computes and self._settles(call, invocation)
                self.experiment(self, call, partial(self._run_again, call, invocation))
        return returned.leaves

    def _measure(self, call: ProbedCall, forward: PassMeter, saved: Sequence[Tensor]) -> None:
        roots = [result for result in call.results if result.requires_grad]
        for node in backward_graph(roots, before=call.given.tensors):
            call.has_own_backward |= custom_function(node) is not None
            if hasattr(node, "variable") and self._is_foreign(node.variable):
                raise not_a_parameter(node.variable)
        weights = [self.stand_ins[name] for name in call.log.read]
        if any(weight.grad is not None for weight in weights if weight.is_leaf):
            raise CaptureError("The forward pass calls backward(). Leave that to forward_backward.")
        seeds = [torch.ones_like(root) for root in roots]
        # The gradient of a loss is the same whatever the examples. Fused losses ask whether it is 1.
        backward_log = KernelLog(self._names, [*saved, *(seed for seed in seeds if seed.numel() > 1)])
        self._observers = [(backward := PassMeter(self._names)).observe, backward_log.note]
        with torch.autocast(self.subject.device.type, enabled=False), _noting_saved([]):
            torch.autograd.backward(roots, seeds)
        self._observers = []
        call.log.reads_statistic |= backward_log.reads_statistic
        call.cost = probed_cost(forward, backward, call.given.tensors, saved, weights)
        self._drop_gradients()

    def _is_foreign(self, tensor: Tensor) -> bool:
        storage = tensor.untyped_storage()
        return storage not in self._made and storage not in self._names

    def _drop_gradients(self) -> None:
        for name in self._trained:
            self.stand_ins[name].grad = None

    def trial(self, call: ProbedCall, alone: ProbedCall, run: Callable[[Arguments], list[Tensor]]) -> Trial:
        """Only small weights get gradients in it."""
        weights = [self.stand_ins[name] for name in sorted(call.log.read & self._trained)]
        for weight in weights:
            weight.requires_grad_(has_values(weight))
        self._trained -= {name for name in call.log.read if not has_values(self.stand_ins[name])}
        return Trial(run, call.given, alone.given, weights)

    def _settles(self, call: ProbedCall, invocation: Invocation) -> bool:
        first, snapshots = self._run_again(call, invocation, call.given), call.tracer.reads.snapshots
        written = {write.place: write.new for write in snapshots.writes()}
        second, later = _results(call, invocation, call.given), {write.place: write.new for write in snapshots.writes()}
        same_values = later.keys() == written.keys() and all(same(later[place], written[place]) for place in later)
        return same_values and all(map(torch.equal, first, second))

    def _run_again(self, call: ProbedCall, invocation: Invocation, arguments: Arguments) -> list[Tensor]:
        call.tracer.reads.rewind()
        return _results(call, invocation, arguments)


def _results(call: ProbedCall, invocation: Invocation, arguments: Arguments) -> list[Tensor]:
    tensors = [each.clone() if at in call.overwritten else each for at, each in enumerate(arguments.tensors)]
    with FixedRandomness():
        result = arguments.with_tensors(tensors).call(invocation.original)
    return [*tensors_in(result), *(tensors[at] for at in call.overwritten)]


def _apart_from_graph(tensor: Tensor) -> Tensor:
    """It may be changed in place, which a leaf may not."""
    if not tensor.requires_grad or isinstance(tensor, nn.Parameter):
        return tensor
    with torch.enable_grad():
        return tensor.detach().requires_grad_().clone()


def _dropping_saved() -> saved_tensors_hooks:
    return saved_tensors_hooks(lambda tensor: None, lambda nothing: nothing)


def _noting_saved(saved: list[Tensor]) -> saved_tensors_hooks:
    def note(tensor: Tensor) -> Tensor:
        saved.append(kept := tensor.detach())
        return kept

    return saved_tensors_hooks(note, lambda tensor: tensor)
