"""Describes a plan's model for other training tools, and predicts a recipe as they would run it."""

from dataclasses import replace
from functools import cache

from torch import nn

from shardwright.core.graph import Graph, Op
from shardwright.core.mesh import LayerAxes
from shardwright.core.plan import Estimate, Plan
from shardwright.core.workload import Workload
from shardwright.export.architecture import Architecture
from shardwright.export.nearest_recipe import nearest_recipe
from shardwright.export.recipe import PretrainingTool, Recipe, Tool
from shardwright.export.whole_block_check import block_of
from shardwright.pipeline.performance_model import PerformanceModel, Recompute
from shardwright.search.pinned_options import Pins
from shardwright.search.plain_fsdp import as_alike, plain_candidate
from shardwright.torch.batch import Batch
from shardwright.torch.capture import CPU, collecting_seldom
from shardwright.torch.device_redirection import values_on
from shardwright.torch.models.loading import Loaded, load_planned
from shardwright.torch.models.losses import loss_of_kind
from shardwright.torch.planned_model import PlannedModel


@collecting_seldom()
def predicted_recipe(plan: Plan, tool_type: type[Tool], source: str | None) -> tuple[Tool, Recipe, Estimate]:
    """`source` names the model, if the plan was made from Python code."""
    workload = tool_type.workload(plan)
    loaded = load_planned(replace(plan, workload=workload), source)
    tool, cluster = tool_type(plan, architecture_of(loaded.model)), as_alike(plan.cluster)
    as_written, with_fused_loss = (_planned_model(loaded, plan, workload, chunks) for chunks in (False, True))

    @cache
    def graph_at(rows: int, axes: LayerAxes) -> Graph:
        """Our passes split a sequence only if its tokens are packed. Such rows are full here, so none is skipped."""
        if axes.tp == 1 or not isinstance(tool, PretrainingTool):
            return as_written.use(lambda graphs: graphs.packed_or_padded(rows, axes, packs=axes.cp > 1))
        # These tools have sequence parallelism, and a loss over a split vocabulary, which only our fused loss has.
        graph = with_fused_loss.use(lambda graphs: graphs.packed_or_padded(rows, axes, packs=True))
        return _with_logits(graph, rows * (workload.seq or 0) // axes.cp)

    def predict(recipe: Recipe) -> Estimate:
        graph = graph_at(recipe.microbatch, recipe.axes)
        model = PerformanceModel.on_mesh(
            graph, cluster, recipe.workload, recipe.microbatch, recipe.mesh, recipe.sharding
        )
        recompute: Recompute | int = "full" if recipe.recomputed == "all" else recipe.recomputed or "none"
        return plain_candidate(model, recompute, recipe.keeps, recipe.layers).estimate

    return tool, *nearest_recipe(tool, predict)


def _with_logits(graph: Graph, tokens: int) -> Graph:
    """A fused loss never holds its rank's logits. Others save them in fp32, and make a gradient of that size."""

    def unfused(op: Op) -> Op:
        size_bytes = 4 * tokens * max((graph.parameters[name].shape[0] for name in op.parameters), default=0)
        return replace(op, saved_bytes=op.saved_bytes + size_bytes, scratch_bytes=op.scratch_bytes + size_bytes)

    return replace(graph, ops=tuple(unfused(op) if op.fused_loss else op for op in graph.ops))


def _planned_model(loaded: Loaded, plan: Plan, workload: Workload, chunks_loss: bool) -> PlannedModel:
    batch = Batch.of(loaded.example)
    batch = replace(batch, tensors=tuple(values_on(CPU, tensor) for tensor in batch.tensors))
    if batch.rows == 1 and workload.batch > 1:  # a size of 1 cannot be symbolic
        batch = batch.resized(2, batch.may_be_batched)
    loss = loss_of_kind("custom", loaded.loss) if plan.model.loss == "custom" else None
    pins, made_up = Pins(microbatch=plan.microbatch if plan.model.mixing else None), plan.model.config is not None
    return PlannedModel(loaded.model, loss, batch, CPU, plan.cluster, workload, pins, made_up, chunks_loss)


def architecture_of(model: nn.Module) -> Architecture:
    shapes = {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}
    blocks = dict.fromkeys(filter(None, map(block_of, shapes)))
    modules = dict(model.named_modules())
    classes = tuple(dict.fromkeys(type(modules[name]).__name__ for name in blocks if name in modules))
    config = getattr(model, "config", None)
    if config is None or not hasattr(config, "attribute_map"):
        return Architecture({}, shapes, classes, is_decoder=False, has_tp_plan=False)
    settings = config.to_dict() | {name: getattr(config, name, None) for name in config.attribute_map}
    described = Architecture(settings, shapes, classes, False, bool(getattr(config, "base_model_tp_plan", None)))
    generates = hasattr(model, "generate") and not settings.get("is_encoder_decoder")
    is_decoder = generates and described.heads > 0 and described.size("num_hidden_layers") == len(blocks)
    return replace(described, is_decoder=is_decoder)
