"""The `device_map` of transformers' `from_pretrained` and accelerate's `dispatch_model`."""

from shardwright.core.errors import InputError
from shardwright.core.names import natural
from shardwright.core.plan import Plan
from shardwright.export.whole_block_check import ADVICE, block_of, holders, require_whole_blocks

TARGET = "a device map"


def device_map(plan: Plan) -> dict[str, int | str]:
    """An entry for each block, and for each other module that has tensors. Inputs move when such a module is called."""
    require_whole_blocks(plan, TARGET)
    owners: dict[str, int] = {}
    for name, devices in sorted(holders(plan).items(), key=lambda item: item[0] in plan.copied):
        if len(devices) > 1 and name not in plan.copied:
            raise InputError(
                f"Devices {devices[0]} and {devices[1]} both use {name}. With {TARGET} each would train a copy of its "
                f"own. {ADVICE}"
            )
        for owner in map(_owner, (name, *plan.model.tied.get(name, ()))):
            if owners.setdefault(owner, devices[0]) != devices[0] and name not in plan.copied:
                raise InputError(f"{owner} is spread over devices {owners[owner]} and {devices[0]}. {ADVICE}")
    for owner in map(_owner, plan.model.buffers):
        owners.setdefault(owner, plan.stages[0].device)
    # A module's own tensors are named one by one if it holds other entries too, which it would otherwise override.
    parents = {owner[:at] for owner in owners for at, character in enumerate(owner) if character == "."} | {""}
    aliases = (alias for names in plan.model.tied.values() for alias in names)
    tensors = (*holders(plan), *aliases, *plan.model.buffers)
    entries = {name if _owner(name) in parents else _owner(name): owners[_owner(name)] for name in tensors}
    ordered = sorted(entries, key=lambda name: (entries[name], natural(name)))
    return {name: "cpu" if plan.cluster.platform == "cpu" else entries[name] for name in ordered}


def _owner(tensor: str) -> str:
    return block_of(tensor) or tensor.rpartition(".")[0]
