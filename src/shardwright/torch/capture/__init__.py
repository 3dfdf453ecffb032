"""From an unmodified module to a `Program` that runs, and to a `Graph` that describes it. No weights are allocated.

These are the steps:

- `export` runs `torch.export` on the loss. What that would silently drop is kept, or raises an `UntraceableError`.
- `opaque` makes the call around such an error one op, and the capture starts again.
- `python` follows the bytecode that runs, to find the guards.
- `lower` makes one flat graph. Ties become one input, sizes become expressions, and `no_grad` and `autocast` become
  marks on ops.
- `in_place_ops` and `simplify` leave a graph whose data flow alone orders the ops.
- `program_to_graph` derives the `Graph`, here and after every pass.

The graph does not go through `run_decompositions`, which would drop `no_grad`, bake in strides and take as long again.
Ops stay the ones that the model called, so a stage uses the kernels that the unsplit model would.

Capture, the search and the runtime see the model and the frozen models of its loss as one tree of modules. Storage sees
the model alone.
"""

import gc
import traceback
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import sympy
import torch
from torch import nn

from shardwright.core.errors import CaptureError
from shardwright.torch.batch import Batch
from shardwright.torch.capture.export import export
from shardwright.torch.capture.external_tensors import Constants
from shardwright.torch.capture.in_place_ops import isolate_writes
from shardwright.torch.capture.lower import lower
from shardwright.torch.capture.opaque.call_sites import WHOLE_LOSS, OpaqueSites, Site, WidenError
from shardwright.torch.capture.opaque.probe_run import Subject
from shardwright.torch.capture.opaque.probing import probe
from shardwright.torch.capture.opaque.tracing import OpaqueTracer
from shardwright.torch.capture.program_to_graph import describe, describe_model
from shardwright.torch.capture.python.side_effects import Effects, guards_of, leaving_no_trace
from shardwright.torch.capture.simplify import simplify
from shardwright.torch.capture.unsupported_constructs import (
    CustomFunctionError,
    InnerGradientError,
    keeping_len_symbolic,
)
from shardwright.torch.capture.untraceable import UntraceableError
from shardwright.torch.guards import Guards
from shardwright.torch.internals import tree_leaves
from shardwright.torch.model_state import Slot, find_slots
from shardwright.torch.nodes import is_constant, is_custom, is_random
from shardwright.torch.program import Lengths, LossFunction, Program, facts

# Fake CPU tensors serve to plan for any cluster. Without CUDA, autograd aborts the process on fake CUDA tensors.
CPU = torch.device("cpu")


@contextmanager
def collecting_seldom() -> Iterator[None]:
    """Tracing and searching make millions of small objects. Python's collector would visit all of torch's each time."""
    thresholds = gc.get_threshold()
    gc.set_threshold(200_000, *thresholds[1:])
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


@collecting_seldom()
@torch.inference_mode(False)
def capture(
    model: nn.Module,
    loss: LossFunction,
    batch: Batch,
    lengths: Lengths = (),
    device: torch.device = CPU,
    constants: Constants | None = None,
    sites: OpaqueSites | None = None,
) -> Program:
    """Traces the loss into a program.

    The number of rows is always symbolic. Each further symbolic size in `lengths` makes the capture slower.
    The loss is as the model wrote it, and so is right for a whole batch. The passes prepare it for microbatches.
    With `constants`, which notes the other tensors that the loss reads, the program is for planning only.

    Where the trace fails, the innermost call around the cause becomes opaque, and it starts again. `sites` has
    those of earlier captures, and is added to.
    """
    sites = sites or OpaqueSites(model)
    sites.add_hooked_modules()
    subject = Subject(model, find_slots(model), loss, device, sites)
    while True:
        try:
            with leaving_no_trace() as passes:
                known = probe(subject, batch, lengths) if sites.reasons else []
                return _traced(OpaqueTracer(subject, known), batch, lengths, passes, constants)
        except WidenError as error:
            if not sites.add_first(error.callers, sites.reasons[error.site]):
                raise CaptureError(f"Cannot capture the model, although {error.site.name} is an opaque call.") from None
        except UntraceableError as error:
            if not sites.add_first(_sites_around(error, sites, passes), error.reason):
                raise


def _sites_around(error: UntraceableError, sites: OpaqueSites, passes: Sequence[Effects]) -> list[Site]:
    if isinstance(error, CustomFunctionError):
        return [sites.of_custom_function(error.function), WHOLE_LOSS]
    if isinstance(error, InnerGradientError) or error.line is None:
        return [WHOLE_LOSS]
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if any(frame.f_code == WHOLE_LOSS.code for frame in frames):
        return sites.around(reversed(frames))
    return sites.around(next((stack for each in reversed(passes) if (stack := each.tracer.stack_at(error.line))), []))


def _traced(
    opaque: OpaqueTracer, batch: Batch, lengths: Lengths, passes: list[Effects], constants: Constants | None
) -> Program:
    model, slots = opaque.subject[:2]
    export_loss = partial(export, opaque, batch, lengths, passes, constants)
    trace = keeping_len_symbolic(export_loss)
    graph, signature = lower(trace, slots, batch)
    opaque.put_in(graph)
    results = tree_leaves(graph.output_node().args)
    notes = zip(reversed(trace.notes), reversed(results), strict=False)
    # A table that is built on first use is harmless.
    varying = [name for name, node in notes if name in trace.overwritten or not is_constant(node)]
    if varying or passes[-1].may_differ_next_time:
        keeping_len_symbolic(partial(export_loss, varying))
    isolate_writes(graph, trace.reassigned, trace.metrics)
    simplify(graph, signature.traced)
    nodes, description = describe(graph, describe_model(model, slots, trace.trained, signature), signature)
    random = any(is_random(node) or is_custom(node) or facts(node).opaque for node in nodes)
    guards = guards_of(passes, map(Slot.get, slots.values()))
    # Other settings could make an opaque call mix examples, or return other shapes.
    opaque_guards = Guards(read for call in opaque.known for read in call.state.settings)
    leaves = tree_leaves(
        [(node.args, node.kwargs, facts(node).source or ()) for node in graph.nodes if node.op != "output"]
    )
    numbers = [leaf for leaf in leaves if isinstance(leaf, int | float | complex | str | sympy.Expr)]
    literals = zlib.crc32(repr(numbers).encode())
    return Program(nodes, description, signature, random, guards, opaque_guards, literals)
