"""What a plan has chosen, in the words of people who run ZeRO or Megatron."""

from shardwright.core.names import size_text
from shardwright.core.plan import Plan, RunnerUp
from shardwright.report.text import counted

_STATES = {"replicated": "DDP", "sharded": "ZeRO-1", "fully-sharded": "FSDP"}


def choices(plan: Plan) -> dict[str, str]:
    """Each topic with a phrase."""
    topics = {
        "Parallelism": _parallelism(plan),
        "Batch": batch(plan),
        "Training": training(plan),
        "Checkpointing": _checkpointing(plan),
        "Resharding": _resharding(plan),
        "Memory": _memory(plan),
    }
    return {topic: text for topic, text in topics.items() if text}


def state_name(plan: Plan | RunnerUp) -> str:
    name = _STATES["fully-sharded" if plan.fully_sharded else "sharded" if plan.sharded else "replicated"]
    return f"{name} in groups of {plan.shard_degree}" if plan.shard_degree not in (None, plan.dp * plan.cp) else name


def _parallelism(plan: Plan) -> str:
    replicas, stages = plan.dp * plan.cp, len(plan.stages)
    state = state_name(plan).replace("FSDP", "FSDP (ZeRO-3)")
    parts = [
        f"{state} over {replicas:,} {'replicas' if plan.cp == 1 else 'ranks'}" if replicas > 1 else "",
        f"tensor parallel over {plan.tp}" if plan.tp > 1 else "",
        f"context parallel over {plan.cp}" if plan.cp > 1 else "",
        f"expert parallel over {plan.ep}" if plan.ep > 1 else "",
        f"a {plan.schedule} pipeline of {stages} stages on {counted(plan.pp, 'rank')}" if stages > 1 else "",
    ]
    return "; ".join(filter(None, parts)) or "none"


def batch(plan: Plan) -> str:
    workload = plan.workload
    lengths = "/".join(f"{length:,}" for length in (workload.seq, workload.target_seq) if length)
    examples = counted(workload.batch, "example") + (f" of {lengths} tokens" if lengths else "")
    microbatches = f"{counted(plan.microbatches, 'microbatch', 'microbatches')} of {plan.microbatch}"
    return f"{examples}, as {microbatches}{' a replica' if plan.dp > 1 else ''}"


def training(plan: Plan) -> str:
    dtype, workload = plan.model.dtype, plan.workload
    parts = [
        f"{dtype.replace('bfloat', 'bf').replace('float', 'fp')} weights" if dtype else "",
        "bf16 autocast" if workload.precision == "bf16" else "" if dtype else workload.precision,
        f"LoRA rank {plan.model.lora}" if plan.model.lora else "",
        workload.optimizer,
        "compiled" if workload.compile else "",
    ]
    return ", ".join(filter(None, parts))


def _checkpointing(plan: Plan) -> str:
    whole, partly = (any(getattr(stage, name) for stage in plan.stages) for name in ("recompute", "selective"))
    if not (whole or partly):
        return "none"
    layers = plan.recomputed_layers
    if not (layers and layers.whole + layers.partly):
        return " and ".join(name for name, is_used in (("full", whole), ("selective", partly)) if is_used)
    counts = {"full": layers.whole, "selective": layers.partly}
    listed = " and ".join(f"{name} in {count}" for name, count in counts.items() if count)
    return f"{listed} of {counted(layers.total, 'layer')}"


def _resharding(plan: Plan) -> str:
    """FSDP's `reshard_after_forward` and `no_sync`, which the plan sets for each block."""
    if not (blocks := [block for stage in plan.stages for block in stage.blocks]):
        return ""
    weights, gradients = sum(each.keeps_weights for each in blocks), sum(each.keeps_gradients for each in blocks)
    if not weights:
        return "after every pass"

    def share(count: int) -> str:
        return "all" if count == len(blocks) else f"{count / len(blocks):.0%}"

    text = f"{share(weights)} of FSDP's units stay gathered, as in ZeRO-2"
    return f"{text}; {share(gradients)} reduce their gradients only once a step" if gradients else text


def _memory(plan: Plan) -> str:
    parts = plan.estimate.devices[plan.fullest].parts_bytes
    return ", ".join(f"{name} {size_text(size_bytes)}" for name, size_bytes in parts.items() if size_bytes)
