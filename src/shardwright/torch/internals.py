"""Every use of a private part of torch. tests/test_internals.py pins what each one relies on."""

import copy
import inspect
import io
import logging
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, redirect_stderr
from dataclasses import astuple
from functools import cache, partial
from types import MethodType
from typing import Any, cast
from unittest import mock

import sympy
import torch
import torch._functorch.config
import torch.distributed as dist
from torch import fx
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed.distributed_c10d import _resolve_process_group
from torch.distributed.tensor import DTensor, Placement, Shard
from torch.distributed.tensor.placement_types import _StridedShard
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import TreeSpec, tree_flatten, tree_flatten_with_path, tree_leaves, tree_map, tree_unflatten
from torch.utils._sympy.printers import PythonPrinter

__all__ = ["FakeTensor", "FakeTensorMode", "TreeSpec", "tree_flatten", "tree_leaves", "tree_map", "tree_unflatten"]


class KernelObserver(TorchDispatchMode):
    """Calls `observe(op, args, kwargs, result)` after each kernel, the backward pass's included."""

    def __init__(self, observe: Callable[[Any, tuple, dict, Any], None]) -> None:
        super().__init__()
        self.observe = observe

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        result = op(*args, **(kwargs or {}))
        self.observe(op, args, kwargs or {}, result)
        return result


class KernelReplacer(TorchDispatchMode):
    """Calls `replacements[op]` in place of each kernel that has one."""

    def __init__(self, replacements: Mapping[Any, Callable[..., Any]]) -> None:
        super().__init__()
        self.replacements = replacements

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        return self.replacements.get(op, op)(*args, **(kwargs or {}))


class KernelHandler(TorchDispatchMode):
    """Calls `handle(op, args, kwargs)` in place of every kernel, and of every operator that holds a graph."""

    supports_higher_order_operators = True

    def __init__(self, handle: Callable[[Any, tuple, dict], Any]) -> None:
        super().__init__()
        self.handle = handle

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        return self.handle(op, args, kwargs or {})


MODULE_CALL: Any = torch.nn.Module._call_impl  # a module's hooks, and its `forward`
OPERATOR_TYPES = (type(torch.ops), torch._ops._OpNamespace, torch._ops.OpOverloadPacket, torch._ops.OpOverload)
READ_NUMBER = torch.ops.aten._local_scalar_dense.default  # the kernel behind `item`, `float` and `bool`


@contextmanager
def fake_job(rank: int, size: int) -> Iterator[None]:
    """Makes this process one rank of a job that has no others. Its collectives and transfers end at once."""
    from torch.testing._internal.distributed.fake_pg import FakeStore  # importing it registers the backend

    hook = sys.excepthook  # which torch wraps, to name the rank
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=size)
    try:
        yield
    finally:
        dist.destroy_process_group()
        sys.excepthook = hook


def is_collective(op: Any) -> bool:
    return getattr(op, "namespace", "").lstrip("_").startswith("c10d")


def silenced_if_group(argument: Any) -> Any:
    """For an argument of a collective's kernel. In place of a process group: one like it that sends nothing."""
    if not (isinstance(argument, torch.ScriptObject) and argument._type().name() == "ProcessGroup"):  # type: ignore[attr-defined]
        return argument
    group = dist.ProcessGroup.unbox(argument)
    silent = dist.ProcessGroup(dist.HashStore(), group.rank(), group.size())
    backend = torch._C._distributed_c10d.FakeProcessGroup._create_internal(group.rank(), group.size())
    for platform in "cpu", "cuda":
        silent._register_backend(torch.device(platform), dist.ProcessGroup.BackendType.CUSTOM, backend)
    return silent.boxed()


def is_persistent(module: torch.nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


def autocast_ops(platform: str) -> set[str]:
    """The overloads of torch's own ops that the platform's autocast has a rule for, such as `sum.dim_IntList`."""
    registered = torch._C._dispatch_get_registrations_for_dispatch_key(f"Autocast{platform.upper()}")
    return {name.removeprefix("aten::") for name in registered if name.startswith("aten::")}


@contextmanager
def replacing_cpu_autocast(rules: Mapping[str, Callable[..., Any] | None]) -> Iterator[None]:
    """Within the block, the CPU's autocast calls these in place of its own rules. `None` leaves an op alone."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):  # that a kernel is overridden
            for name, rule in rules.items():
                library.impl(name, rule or torch.library.fallthrough_kernel, "AutocastCPU")
        yield


def fused_attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, bias: torch.Tensor | None, dropout: float
) -> torch.Tensor:
    """CUDA's memory-efficient kernel. It takes fake tensors of any device."""
    return torch.ops.aten._scaled_dot_product_efficient_attention(query, key, value, bias, True, dropout)[0]


def onednn_linear(x: torch.Tensor, matrix: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """The kernel that `torch.compile` uses for a linear layer on the CPU. It has no gradient."""
    is_dense = matrix.is_contiguous() or matrix.t().is_contiguous()  # it is very slow with any other strides
    return torch.ops.mkldnn._linear_pointwise.default(
        x, matrix if is_dense else matrix.contiguous(), bias if bias is None else bias.contiguous(), "none", [], ""
    )


def is_plain_parameter(tensor: torch.Tensor) -> bool:
    """Not of a subclass with kernels of its own. A fake parameter stands for a plain one."""
    return isinstance(tensor, torch.nn.Parameter) and type(tensor) in (torch.nn.Parameter, FakeTensor)


def is_tracing() -> bool:
    """Whether an op that is called now comes from traced code. Those with which torch handles a traced op do not."""
    if torch.compiler.is_exporting():
        return get_proxy_mode() is not None
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def as_if_exporting(exporting: bool) -> AbstractContextManager[Any]:
    """Sets what `is_compiling` and `is_exporting` answer. Libraries take other paths by them."""
    return mock.patch.multiple(torch.compiler, _is_compiling_flag=exporting, _is_exporting_flag=exporting)


def function_modes() -> list[Any]:
    """The torch function modes that have been entered, from the outermost."""
    return torch.overrides._get_current_function_mode_stack()


def fake_mode_without_pointers() -> FakeTensorMode:
    """Its tensors raise when asked for their address. Otherwise a foreign kernel would get a null pointer."""
    with torch._functorch.config.patch(fake_tensor_allow_unsafe_data_ptr_access=False):
        return FakeTensorMode()


def has_values(tensor: torch.Tensor) -> bool:
    return not (tensor.is_meta or isinstance(tensor, FakeTensor))


def tensor_without_storage(kind: Any, like: torch.Tensor, device: torch.device) -> Any:
    """An instance of a tensor subclass that takes no memory. Its `__torch_dispatch__` gets every kernel."""
    return torch.Tensor._make_wrapper_subclass(
        kind, like.shape, like.stride(), dtype=like.dtype, device=device, requires_grad=like.requires_grad
    )


def schema(op: Any) -> Any:
    """The signature of a torch operator; `None` for any other callable."""
    return getattr(op, "_schema", None)


def arguments(node: fx.Node) -> dict[str, Any]:
    """An operator call's arguments by name, with the defaults filled in."""
    named = _defaults(node.target) if schema(node.target) else {}
    return named | dict(zip(named, node.args, strict=False)) | dict(node.kwargs)


@cache
def _defaults(op: Any) -> dict[str, Any]:
    return {argument.name: argument.default_value for argument in schema(op).arguments}


def written_arguments(op: Any) -> list[str]:
    signature = schema(op)
    return [a.name for a in signature.arguments if a.alias_info and a.alias_info.is_write] if signature else []


def may_return_view(op: Any) -> bool:
    signature = schema(op)
    return signature is None or any(
        result.alias_info and not result.alias_info.is_write for result in signature.returns
    )


def expression(size: Any) -> sympy.Expr:
    """A traced size in terms of the inputs' sizes."""
    symbolic = isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool)
    return size.node.expr if symbolic else sympy.sympify(size)


def example_value(number: Any) -> Any:
    """What a traced number was for the example; `None` if that depends on values. A plain number is itself."""
    return number.node.hint if isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool) else number


def python_expression(size: sympy.Expr) -> str:
    """Source that may use `math` and `torch`."""
    return PythonPrinter().doprint(size)


def leaf_paths(keywords: Mapping[str, Any]) -> list[str]:
    """The name of each tensor among keyword arguments, such as `extras.mask` or `images.0`."""
    leaves, _ = tree_flatten_with_path(dict(keywords))
    paths: Iterable[Any] = (path for path, leaf in leaves if torch.is_tensor(leaf))
    return [".".join(str(astuple(step)[0]) for step in path) for path in paths]


def assumptions(traced: Any) -> tuple[list[sympy.Expr], Mapping[sympy.Symbol, int]]:
    """What a trace assumed about sizes, and the sizes that it saw. `traced` is any tensor from it."""
    sizes = traced.fake_mode.shape_env
    seen = sizes.backed_var_to_val
    guards = [sizes.replace(guard.expr) for guard in sizes.guards]
    for symbol, bounds in sizes.var_to_range.items():
        if symbol in seen:
            guards.append(sizes.replace(symbol) >= bounds.lower)
            guards += [sizes.replace(symbol) <= bounds.upper] if isinstance(bounds.upper, sympy.Integer) else []
    return guards, {symbol: int(value) for symbol, value in seen.items()}


def assume_equal(size: int, other: int) -> None:
    """Tells a trace that two sizes are equal, which it cannot work out when they depend on values."""
    torch._check(size == other, lambda: f"Expected equal sizes, not {size} and {other}.")


def unvalidated_distributions() -> AbstractContextManager[Any]:
    """Their checks read values, which a trace does not have. The public switch cannot be read to set it back."""
    return mock.patch.object(torch.distributions.Distribution, "_validate_args", False)


def skipping_idle_conversions() -> AbstractContextManager[Any]:
    """Lets `Module.to` and its like return at once if they change nothing. They would fail to swap a fake parameter."""
    convert_all = torch.nn.Module._apply

    def unless_idle(module: torch.nn.Module, convert: Callable[..., Any], recurse: bool = True) -> Any:
        tensors = [*module.parameters(recurse), *module.buffers(recurse)]
        return module if all(convert(each) is each for each in tensors) else convert_all(module, convert, recurse)

    return mock.patch.object(torch.nn.Module, "_apply", unless_idle)


def has_gradient_hooks(tensor: Any) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def in_place_version(tensor: torch.Tensor) -> int:
    """How often the tensor has been written in place, on the meta device too. Writes through `.data` do not count."""
    return 0 if tensor.is_inference() else tensor._version


def intercept_gradient_norms(clip_grad_norm: Callable[..., Any], get_total_norm: Callable[..., Any]) -> None:
    """From now on torch's two functions call these, which get torch's own implementation as a first argument.

    Each of torch's is a `no_grad` wrapper. Replacing what it wraps also reaches names that were imported earlier.
    """
    own: Any = torch.nn.utils.clip_grad
    for wrapper, replacement in (own.clip_grad_norm_, clip_grad_norm), (own._get_total_norm, get_total_norm):
        # Another library may have wrapped it further.
        wrapper = inspect.unwrap(wrapper, stop=lambda each: each.__code__.co_name == "_no_grad_wrapper")
        [cell] = wrapper.__closure__
        cell.cell_contents = partial(replacement, cell.cell_contents)


def has_backward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._backward_hooks or module._backward_pre_hooks)


@cache
def gather_through_host(platform: str) -> torch.library.Library:
    """From now on, DTensor's all-gathers of that platform's tensors go through the host if their group is gloo's.

    They use gloo's coalesced all-gather, which reads any tensor as host memory, and so crashes on a GPU's.
    """
    ops, library = torch.ops._c10d_functional, torch.library.Library("_c10d_functional", "IMPL")

    def all_gather(part: torch.Tensor, size: int, group: Any) -> torch.Tensor:
        resolved: Any = _resolve_process_group(cast(Any, group)) if isinstance(group, str) else group
        if dist.get_backend(resolved) != "gloo":
            return ops.all_gather_into_tensor_coalesced([part], size, group)[0]  # as torch's own kernel does
        [whole] = ops.all_gather_into_tensor_coalesced([part.cpu()], size, group)
        return ops.wait_tensor(whole).to(part.device)

    library.impl("all_gather_into_tensor", all_gather, platform.upper())
    return library  # the kernel lasts as long as this does


def intercept_dtensor_numbers(prepare: Callable[[DTensor], torch.Tensor]) -> None:
    """From now on, `item`, `float` and `bool` of a DTensor read the plain tensor that `prepare` gives for it."""
    handlers: Any = DTensor._op_dispatcher._custom_op_handlers
    handlers[READ_NUMBER] = lambda op, args, kwargs: op(prepare(args[0]))


GATHERS_SEGMENTS = torch.__version__ >= "2.12"  # whether `full_tensor` takes the placements of `shard_by_segment`


def members_of(module: torch.nn.Module) -> tuple[dict[str, Any], ...]:
    """The dicts that a module's `__getattr__` looks in: its parameters, its buffers and its children."""
    return tuple(vars(module).get(name, {}) for name in ("_parameters", "_buffers", "_modules"))


def shard_by_segment(dim: int, segments: int) -> Placement:
    """Each rank has its part of each of that many equal segments."""
    return Shard(dim) if segments == 1 else _StridedShard(dim, split_factor=segments)


def split_of(placement: Placement) -> tuple[int, int] | None:
    """The arguments of `shard_by_segment`; `None` for a placement that splits nothing."""
    if isinstance(placement, _StridedShard):
        return placement.dim, int(placement.split_factor)
    return (placement.dim, 1) if isinstance(placement, Shard) else None


def with_children(module: torch.nn.Module, children: Mapping[str, torch.nn.Module]) -> Any:
    """Another module that has these children, and shares all else with this one."""
    twin = copy.copy(module)
    for name, value in vars(module).items():
        if type(value) is MethodType and value.__self__ is module:  # such as a forward that a library has replaced
            vars(twin)[name] = MethodType(value.__func__, twin)
    vars(twin)["_modules"] = dict(children) | {name: None for name, child in module._modules.items() if child is None}
    return twin


def custom_function(backward_node: Any) -> type | None:
    """The `autograd.Function` behind a node of the backward graph. A registered operator's does not count."""
    function = getattr(backward_node, "_forward_cls", None)
    return None if function is None or function.__name__.startswith("GeneratedBackwardFor_") else function


@contextmanager
def quietly() -> Iterator[None]:
    """On failure, export and fake tensors print tracebacks and pages of advice for torch's own developers."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)
