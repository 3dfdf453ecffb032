"""What we rely on in torch's private parts. If an upgrade breaks one of these, mend shardwright.torch.internals."""

from unittest import mock

import pytest
import torch
from torch.distributed.tensor import DTensor, Shard, distribute_tensor, init_device_mesh
from torch.export import Dim

from shardwright.torch import internals

aten = torch.ops.aten


def test_fake_tensors_allocate_nothing():
    with internals.FakeTensorMode():
        tensor = torch.empty(2**20, 2**20) + 1
        assert internals.is_tracing()
    assert tensor.device.type == "cpu" and isinstance(tensor, internals.FakeTensor)


def test_only_a_conversion_that_changes_nothing_is_skipped():
    with internals.FakeTensorMode():
        fake = torch.nn.Linear(2, 2)
    weight, real = fake.weight, torch.nn.Linear(2, 2)
    with internals.skipping_idle_conversions():
        assert fake.float().to("cpu").weight is weight
        assert real.double().weight.dtype == torch.float64


def test_a_silenced_collective_acts_as_if_all_ranks_had_the_same():
    def handle(op, args, kwargs):
        seen.append(internals.is_collective(op))
        return op(*map(internals.silenced_if_group, args), **kwargs)

    seen, own, gathered = [], torch.ones(2), torch.zeros(6)
    with internals.fake_job(1, 3), internals.KernelHandler(handle):
        torch.distributed.all_reduce(own)
        torch.distributed.all_gather(list(gathered.chunk(3)), own)
    assert seen.count(True) == 2 and gathered.tolist() == [1.0] * 6


def test_which_buffers_a_checkpoint_has():
    module = torch.nn.BatchNorm1d(2)
    module.register_buffer("cache", torch.ones(1), persistent=False)
    persistent = {name for name, _ in module.named_buffers() if internals.is_persistent(module, name)}
    assert persistent == module.state_dict().keys() - {"weight", "bias"}


def test_what_a_trace_tells_of_itself():
    seen = []

    class Model(torch.nn.Module):
        def forward(self, x):
            seen.extend([internals.is_tracing(), internals.example_value(x.shape[0] * 2), internals.example_value(3)])
            return x + 1

    torch.export.export(Model(), (torch.ones(4),), dynamic_shapes=[{0: Dim.DYNAMIC}], strict=False)
    assert seen == [True, 8, 3] and not internals.is_tracing()


def test_a_modules_members_are_what_its_attributes_give():
    module = torch.nn.BatchNorm1d(2)
    module.child = torch.nn.ReLU()
    parameters, buffers, children = internals.members_of(module)
    assert parameters["weight"] is module.weight and buffers["running_mean"] is module.running_mean
    assert children == {"child": module.child}


def test_operator_types():
    assert all(isinstance(each, internals.OPERATOR_TYPES) for each in (torch.ops, aten, aten.add, aten.add.Tensor))


def test_distributions_are_validated_again_afterwards():
    torch.distributions.Distribution.set_default_validate_args(True)  # torch.compile turns that off for good
    with internals.unvalidated_distributions():
        torch.distributions.Normal(0.0, -1.0)
    with pytest.raises(ValueError, match="scale"):
        torch.distributions.Normal(0.0, -1.0)


def test_a_trace_can_be_told_that_two_selections_are_equally_long():
    class Selections(torch.nn.Module):
        def forward(self, x):
            first, second = x[x > 0], x[x > 0]
            internals.assume_equal(first.shape[0], second.shape[0])
            return first if first.shape[0] == second.shape[0] else x

    assert torch.export.export(Selections(), (torch.ones(3),)).module()(torch.tensor([1.0, -1, 2])).tolist() == [1, 2]
    with pytest.raises(RuntimeError, match="not 2 and 3"):
        internals.assume_equal(2, 3)


def test_trees():
    leaves, tree = internals.tree_flatten({"a": [1, 2], "b": None})
    assert leaves == internals.tree_leaves({"a": [1, 2], "b": None}) == [1, 2, None]
    assert internals.tree_unflatten([3, 4, 5], tree) == {"a": [3, 4], "b": 5}


def test_the_observer_sees_the_backward_pass():
    seen = []
    with internals.KernelObserver(lambda op, *_: seen.append(op)):
        torch.ones(2, requires_grad=True).sin().sum().backward()
    assert aten.cos.default in seen


def test_signatures():
    node = torch.fx.Graph().call_function(aten.sum.dim_IntList, (0, [1]))
    assert internals.arguments(node) == {"self": 0, "dim": [1], "keepdim": False, "dtype": None}
    assert internals.written_arguments(aten.add_.Tensor) == ["self"] and not internals.written_arguments(
        aten.add.Tensor
    )
    assert internals.may_return_view(aten.contiguous.default) and not internals.may_return_view(aten.add_.Tensor)


def test_a_branch_on_a_size_becomes_a_guard():
    class Branch(torch.nn.Module):
        def forward(self, x):
            return x + 1 if x.shape[0] % 3 == 1 else x - 1

    exported = torch.export.export(Branch(), (torch.ones(4),), dynamic_shapes=({0: Dim.AUTO},), strict=False)
    traced = exported.graph.find_nodes(op="placeholder")[0].meta["val"]
    guards, seen = internals.assumptions(traced)
    size = internals.expression(traced.shape[0])
    assert seen[size] == 4
    assert [n for n in range(9) if all(guard.subs(size, n) for guard in guards)] == [4, 7]


def test_hooks_on_a_gradient_are_seen():
    weight = torch.ones(1, requires_grad=True)
    for register in weight.register_hook, weight.register_post_accumulate_grad_hook:
        with register(print):
            assert internals.has_gradient_hooks(weight)
        assert not internals.has_gradient_hooks(weight)


def test_a_modules_backward_hooks_are_seen():
    module = torch.nn.Identity()
    with module.register_backward_hook(print):
        assert internals.has_backward_hooks(module)
    assert not internals.has_backward_hooks(module)


def test_custom_functions_are_told_from_builtin_ones():
    class Same(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x + 0

    x = torch.ones(1, requires_grad=True)
    assert internals.custom_function(Same.apply(x).grad_fn) is Same
    assert internals.custom_function(x.sin().grad_fn) is None


def test_placements_by_segment():
    assert internals.shard_by_segment(1, 1) == torch.distributed.tensor.Shard(1)
    assert internals.split_of(internals.shard_by_segment(1, 3)) == (1, 3)
    assert internals.split_of(torch.distributed.tensor.Replicate()) is None


def test_the_numbers_of_dtensors_can_be_intercepted():
    with internals.fake_job(0, 2), mock.patch.dict(DTensor._op_dispatcher._custom_op_handlers):
        number = distribute_tensor(torch.ones(4), init_device_mesh("cpu", (2,)), [Shard(0)], src_data_rank=None).sum()
        internals.intercept_dtensor_numbers(lambda each: each.to_local() - 2)
        assert (number.item(), float(number), bool(number)) == (0, 0, False)


def test_a_kernel_can_be_replaced():
    with internals.KernelReplacer({internals.READ_NUMBER: lambda tensor: 7.0}):
        assert float(torch.ones(2).sum()) == 7


def test_a_fake_job_takes_fake_tensors():
    dist = torch.distributed
    with internals.fake_job(5, 1024), internals.FakeTensorMode():
        group = dist.new_group([4, 5])
        assert (dist.get_rank(), dist.get_world_size(), dist.get_rank(group)) == (5, 1024, 1)
        dist.all_reduce(torch.empty(2**40), group=group, async_op=True).wait()
        dist.irecv(torch.empty(2**40), 4, group).wait()
    assert not dist.is_initialized()


def gather_shards_through_the_host():
    mesh = init_device_mesh("cpu", (2,))
    whole = torch.arange(24.0).view(12, 2)
    placements = [Shard(0), Shard(1), *([internals.shard_by_segment(0, 3)] if internals.GATHERS_SEGMENTS else [])]
    parts = [distribute_tensor(whole, mesh, [placement], src_data_rank=None) for placement in placements]
    library, copied = internals.gather_through_host.__wrapped__("cpu"), []
    for backend, copies in ("gloo", len(parts)), ("nccl", 0):
        with (
            mock.patch.object(torch.distributed, "get_backend", return_value=backend),
            mock.patch.object(torch.Tensor, "cpu", lambda part: copied.append(part) or part.clone()),
        ):
            assert all(torch.equal(part.full_tensor(), whole) for part in parts)
        assert len(copied) == copies
        copied.clear()
    del library


def test_full_tensor_goes_through_the_host_in_gloos_groups_only(workers):
    workers.run(2, gather_shards_through_the_host)


def test_a_fake_parameter_stands_for_a_plain_one():
    with internals.FakeTensorMode():
        tensor = torch.empty(2)
    assert internals.is_plain_parameter(torch.nn.Parameter(tensor)) and not internals.is_plain_parameter(tensor)
    assert tensor.untyped_storage().device.type == "meta"


def test_fused_attention_takes_fake_cpu_tensors():
    with internals.FakeTensorMode():
        x, bias = torch.empty(2, 4, 32, 8, requires_grad=True), torch.empty(2, 4, 32, 32, requires_grad=True)
        internals.fused_attention(x, x, x, bias, 0.1).sum().backward()
    assert (x.grad.shape, bias.grad.shape) == (x.shape, bias.shape)


def test_a_module_with_other_children():
    whole = torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Tanh())
    assert list(internals.with_children(whole, {"0": whole[1]})) == [whole[1]] and len(whole) == 2


def test_a_tensor_without_storage_hands_over_every_kernel():
    class Hollow(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
            raise LookupError(op)

    hollow = internals.tensor_without_storage(Hollow, torch.empty(2**40, 3, device="meta").T, torch.device("cpu"))
    assert (hollow.shape, hollow.stride(), hollow.device.type) == ((3, 2**40), (1, 3), "cpu")
    with pytest.raises(LookupError, match="detach"):
        hollow.detach()


def test_writes_are_counted_on_the_meta_device():
    tensor = torch.empty(3, device="meta")
    assert [internals.in_place_version(tensor), internals.in_place_version(tensor.copy_(torch.ones(3)))] == [0, 1]


def test_versions_count_writes_in_place():
    tensor = torch.zeros(2)
    before = internals.in_place_version(tensor)
    assert internals.in_place_version(tensor.add_(1)) == before + 1
    with torch.inference_mode():
        assert internals.in_place_version(torch.zeros(2).add_(1)) == 0


def test_gradient_norms_are_intercepted_under_names_that_were_imported_earlier(monkeypatch):
    clip, norm, seen = torch.nn.utils.clip_grad_norm_, torch.nn.utils.get_total_norm, []
    for [cell] in clip.__closure__, norm.__closure__:
        monkeypatch.setattr(cell, "cell_contents", cell.cell_contents)  # to have them back afterwards

    def noting(name):
        return lambda torchs, *args: seen.append(name) or torchs(*args)

    internals.intercept_gradient_norms(noting("clip"), noting("norm"))
    weight = torch.ones(1, requires_grad=True)
    (3 * weight).backward()
    assert norm(weight.grad) == clip(weight, 1.0) == 3 and weight.grad.item() == pytest.approx(1)
    assert seen[:2] == ["norm", "clip"]


def test_what_probe_runs_need():
    calls = []
    with internals.KernelHandler(lambda op, args, kwargs: calls.append(op) or op(*args, **kwargs)):
        torch.ones(2).neg()
    assert calls[-1] is torch.ops.aten.neg.default
    with internals.as_if_exporting(True):
        assert torch.compiler.is_compiling() and torch.compiler.is_exporting()
    assert not torch.compiler.is_compiling()
    with torch.overrides.BaseTorchFunctionMode() as mode:
        assert internals.function_modes()[-1] is mode
    with internals.fake_mode_without_pointers(), pytest.raises(RuntimeError, match="data pointer"):
        torch.ones(2).data_ptr()
    module = torch.nn.Identity()
    module.register_forward_hook(lambda *_: 2)
    assert internals.MODULE_CALL(module, 1) == 2
