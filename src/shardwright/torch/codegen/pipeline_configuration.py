"""The generated `create_pipeline_configuration`, whose keys are those of FTPipe's partitions.

`model_inputs` and `model_outputs` have tensors by name. The output is the loss, and a nested input is named like
`extras.mask`. A stage's `inputs` and `outputs` are in the order of its arguments and results, and its `stage_depth`
counts the stages between it and the loss. `tied_parameters` has each parameter with several names or in several stages.
"""

from collections import defaultdict

import sympy

from shardwright.core.plan import Plan
from shardwright.torch.codegen.stage_interfaces import Cut, Port
from shardwright.torch.internals import python_expression
from shardwright.torch.program import ROWS

OUTSIDE = -1


def configuration_lines(plan: Plan, cut: Cut) -> list[str]:
    users: dict[Port, list[int]] = defaultdict(list, {("op", cut.graph.loss): [OUTSIDE]})
    for stage, inputs in enumerate(cut.inputs):
        for port in inputs.values():
            users[port].append(stage)
    depths = [0] * len(plan.stages)
    for stage in reversed(range(len(depths))):
        later = [user for port in cut.outputs[stage].values() for user in users[port] if user != OUTSIDE]
        depths[stage] = max((depths[user] + 1 for user in later), default=0)
    sizes = {symbol: sympy.Integer(size) for symbol, size in cut.signature.traced.symbols.items()}
    sizes[ROWS] = sympy.Symbol("batch_size", integer=True, positive=True)

    def entries(ports: dict[str, Port], indent: int) -> list[str]:
        lines = []
        for name, port in ports.items():
            (kind, at), tensor = port, cut.spec(port)
            shape = ", ".join(python_expression(size.xreplace(sizes)) for size in tensor.shape)
            batched = any(ROWS in size.free_symbols for size in tensor.shape)
            gradient, creator = (
                (cut.graph.ops[at].differentiable, cut.assignment[at]) if kind == "op" else (False, OUTSIDE)
            )
            figures = f"[{shape}], {tensor.dtype}, {batched}, {gradient}, {creator}, {users[port]}"
            lines.append(f"{' ' * indent}{cut.keywords.get(name, name)!r}: tensor({figures}),")
        return lines

    model_inputs: dict[str, Port] = {name: ("input", at) for at, name in enumerate(cut.keywords)}
    loss = {name: port for outputs in cut.outputs for name, port in outputs.items() if port == ("op", cut.graph.loss)}
    lines = [
        f"def create_pipeline_configuration(batch_size={plan.microbatch}):",
        '    """Shapes are for the lengths of the plan. In `created_by` and `used_by`, -1 is the caller."""',
        "",
        "    def tensor(shape, dtype, is_batched, req_grad, created_by, used_by):",
        "        return dict(",
        "            shape=torch.Size(shape), dtype=dtype, is_batched=is_batched, req_grad=req_grad,",
        "            created_by=created_by, used_by=used_by,",
        "        )",
        "",
        "    return {",
        "        'batch_dim': 0,",
        *("        'model_inputs': {", *entries(model_inputs, 12), "        },"),
        *("        'model_outputs': {", *entries(loss, 12), "        },"),
        "        'stages': {",
    ]
    for index, rank in enumerate(stage.device for stage in plan.stages):
        device = "cpu" if plan.cluster.platform == "cpu" else f"cuda:{rank}"
        lines += [
            f"            {index}: {{",
            f"                'stage_cls': Stage{index},",
            f"                'devices': [{device!r}],",
            f"                'rank': {rank},",
            f"                'stage_depth': {depths[index]},",
            *("                'inputs': {", *entries(cut.inputs[index], 20), "                },"),
            *("                'outputs': {", *entries(cut.outputs[index], 20), "                },"),
            "            },",
        ]
    lines += ["        },", "        'tied_parameters': {"]
    for name, parameter in cut.graph.parameters.items():
        stages = [index for index, names in enumerate(cut.tensors) if name in names]
        if len(stages) > 1 or parameter.aliases:
            lines.append(f"            {name!r}: {{'names': {[name, *parameter.aliases]!r}, 'stages': {stages}}},")
    return [*lines, "        },", "    }"]
