"""No step runs a capture that a change in a Python value has outdated, and no other change costs a capture."""

import builtins
import contextvars
import copy
import functools
import itertools
import logging
import operator
import os
import queue
import random
import sys
import threading
import time
import types
import weakref
from collections import ChainMap, deque, namedtuple
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from tqdm import tqdm

import shardwright.torch as swt
from shardwright import CaptureError
from shardwright.torch.capture.python.side_effects import Effects, guards_of

# Each holder puts a value somewhere, and returns a function that reads it and one that replaces it.


def in_instance(value):
    box = types.SimpleNamespace(alpha=value)
    return (lambda: box.alpha), (lambda new: setattr(box, "alpha", new))


def in_class(value):
    class Base:
        alpha = value

    class Config(Base):
        pass

    return (lambda: Config.alpha), (lambda new: setattr(Base, "alpha", new))


def shadowing_its_class(value):
    class Config:
        alpha = staticmethod(value) if callable(value) else value

        def get(self):
            return self.alpha

    config = Config()
    return config.get, (lambda new: setattr(config, "alpha", new))


def in_global(value):
    module = types.ModuleType("settings")
    exec("def helper(): return ALPHA", vars(module))
    module.ALPHA = value
    return (lambda: module.helper()), (lambda new: setattr(module, "ALPHA", new))


def imported_inside(value):
    name = f"settings_{next(NUMBERS)}"
    module = sys.modules[name] = types.ModuleType(name)
    module.ALPHA, scope = value, {}
    exec(f"def read():\n from {name} import ALPHA\n return ALPHA", scope)
    return scope["read"], (lambda new: setattr(module, "ALPHA", new))


def in_cell(value):
    def write(new):
        nonlocal value
        value = new

    return (lambda: value), write


def under_torchs_decorator(value):
    read, write = in_instance(value)
    return torch.no_grad()(read), write


def in_cleared_cache(value):
    box = Box(value)
    (read := functools.cache(lambda: box.alpha))()
    return read, (lambda new: (setattr(box, "alpha", new), read.cache_clear()))


def by_pattern(box):
    match box:
        case Box(alpha=alpha):
            return alpha


def in_default(value):
    def read(alpha=value):
        return alpha

    return read, (lambda new: setattr(read, "__defaults__", (new,)))


def behind_property(value):
    class Schedule:
        __slots__ = ("_alpha",)

        @property
        def alpha(self):
            return self._alpha

    schedule = Schedule()
    schedule._alpha = value
    return (lambda: schedule.alpha), (lambda new: setattr(schedule, "_alpha", new))


def behind_getattr(value):
    class Attributes(dict):
        __getattr__ = dict.__getitem__

    config = Attributes(alpha=value)
    return (lambda: config.alpha), (lambda new: config.update(alpha=new))


def by_computed_name(value):
    box = types.SimpleNamespace(weight_1=value)
    return (lambda: getattr(box, f"weight_{len('a')}")), (lambda new: vars(box).update(weight_1=new))


def in_container(make, key, read=operator.getitem):
    def hold(value):
        container = make(value)
        return (lambda: read(container, key)), (lambda new: container.__setitem__(key, new))

    return hold


def in_object(read):
    def hold(value):
        box = Box(value)
        return functools.partial(read, box), (lambda new: setattr(box, "alpha", new))

    return hold


def from_cache(value):
    settings = functools.cache(lambda: Box(value))
    box = settings()
    return (lambda: settings().alpha), (lambda new: setattr(box, "alpha", new))


def by_weak_reference(value):
    reference = weakref.ref(box := Box(value))
    return (lambda: reference().alpha), (lambda new: setattr(box, "alpha", new))


def in_context(value):
    (variable := contextvars.ContextVar("alpha")).set(value)
    return (lambda: variable.get()), variable.set


def in_thread(value):
    (local := threading.local()).alpha = value
    return (lambda: local.alpha), (lambda new: setattr(local, "alpha", new))


def in_submodule(value):
    outer = nn.ModuleDict({"inner": nn.Identity()})
    outer["inner"].alpha = value
    return (lambda: [each.alpha for each in outer.values()].pop()), (lambda new: setattr(outer.inner, "alpha", new))


def in_record(value):
    record = namedtuple("Record", "items")([value])
    return (lambda: record.items[0]), (lambda new: record.items.__setitem__(0, new))


@dataclass
class Box:
    alpha: object


NUMBERS = itertools.count()
HOLDERS = [
    in_instance,
    in_class,
    shadowing_its_class,
    in_global,
    imported_inside,
    in_cell,
    in_default,
    under_torchs_decorator,
    in_cleared_cache,
    in_object(by_pattern),
    behind_property,
    behind_getattr,
    by_computed_name,
    from_cache,
    by_weak_reference,
    in_context,
    in_thread,
    in_submodule,
    in_record,
    in_container(lambda value: {"alpha": value}, "alpha", lambda mapping, key: mapping[key]),
    in_container(lambda value: {"alpha": value}, "alpha", lambda mapping, key: mapping.get(key, 0)),
    in_container(lambda value: {"alpha": value}, "alpha", lambda mapping, key: (lambda alpha: alpha)(**mapping)),
    in_container(lambda value: ChainMap({}, {"alpha": value}), "alpha"),
    in_container(lambda value: [0] * 300 + [value], -1),
    in_container(lambda value: deque([value]), 0),
    in_object(operator.attrgetter("alpha")),
    in_object(lambda box: vars(box)["alpha"]),
    in_object(lambda box: box.__dict__["alpha"]),
    in_object(lambda box: copy.copy(box).alpha),
    in_object(lambda box: max([box], key=id).alpha),
    in_object(lambda box: (box if box else None).alpha),
]


def in_array(number):
    array = np.array([number])
    return (lambda: float(array[0])), array.fill


def in_environment(number):
    def write(new):
        os.environ["SHARDWRIGHT_TEST_ALPHA"] = str(new)

    write(number)
    return (lambda: float(os.environ.get("SHARDWRIGHT_TEST_ALPHA"))), write


def in_dataclass(number):
    box = Box(number)
    return (lambda: asdict(box)["alpha"]), (lambda new: setattr(box, "alpha", new))


def in_scheduler(number):
    scheduler = torch.optim.lr_scheduler.ConstantLR(torch.optim.SGD([torch.zeros(1)], number), factor=1.0)
    return (lambda: scheduler.get_last_lr()[0]), (lambda new: scheduler.load_state_dict({"_last_lr": [new]}))


def formatted(number):
    box = Box(number)
    return (lambda: float("{0.alpha}".format(box))), (lambda new: setattr(box, "alpha", new))  # noqa: UP030, UP032


def nested(innermost, outer):
    """The number lies in one holder, whose reader lies in the next. Returns the reader, and each level's writer."""
    read, write = innermost(2.0)
    writers = [write]
    for holder in outer:
        fetch, replace = holder(read)
        read = functools.partial(lambda inner: inner()(), fetch)
        writers.append(lambda new, replace=replace: replace(lambda: new))
    return read, writers


def traced(read):
    effects = Effects(read)
    with effects.watching():
        read()
    assert not effects.changed
    return guards_of([effects], [])


INNERMOST = [*HOLDERS, in_array, in_environment, in_dataclass, in_scheduler, formatted]


@pytest.mark.parametrize("holder", INNERMOST)
def test_each_way_of_holding_a_value_is_guarded(holder):
    read, write = holder(2.0)
    guards = traced(read)
    assert guards.changed() is None
    write(3.0)
    assert read() == 3.0 and guards.changed()


@given(st.sampled_from(INNERMOST), st.lists(st.sampled_from(HOLDERS), max_size=3), st.integers(0, 3))
@settings(max_examples=300)
def test_a_change_at_any_depth_fails_a_guard(innermost, outer, level):
    read, writers = nested(innermost, outer)
    guards = traced(read)
    assert guards.changed() is None
    writers[level % len(writers)](3.0)
    assert read() == 3.0 and guards.changed()


def split_with(loss, model=None):
    model, x = model or nn.Linear(2, 1), torch.ones(2, 2)
    split = swt.parallelize(model, swt.plan(model, x, devices="1xcpu", loss=loss), loss=loss)
    return split, x


@given(st.sampled_from(INNERMOST), st.lists(st.sampled_from(HOLDERS), max_size=2), st.integers(0, 2))
@settings(max_examples=8)
def test_no_step_is_stale(innermost, outer, level):
    read, writers = nested(innermost, outer)
    split, x = split_with(lambda model, x: read() * model(x).mean())
    before = split.forward_backward(x)
    writers[level % len(writers)](3.0)
    assert split.forward_backward(x).item() == pytest.approx(1.5 * before.item())


def test_a_value_that_is_not_read_costs_no_capture():
    class Trainer:
        def loss(self, model, x):
            captures.append(1)
            return model(x).mean() * self.alpha * state["beta"] * state.get("gamma", 1) * getattr(self, "delta", 1)

    trainer, captures, state = Trainer(), [], {"beta": 1.0}
    trainer.alpha = 2.0
    split, x = split_with(trainer.loss)
    captures.clear()
    for step in range(3):
        trainer.alpha = float("2")
        trainer.step = trainer.mean = state["step"] = split.model.step = step
        split.forward_backward(x)
    assert len(captures) == 1


def test_a_value_that_keeps_changing_is_named():
    config = types.SimpleNamespace(alpha=0.0)
    split, x = split_with(lambda model, x: config.alpha * model(x).mean())
    with pytest.warns(UserWarning, match=r"alpha, which is read at .*test_guards.py:\d+, keeps changing"):
        for config.alpha in range(1, 7):
            split.forward_backward(x)


def test_a_module_with_two_names_is_guarded():
    model = nn.Sequential(nn.Linear(2, 2), scale := nn.LeakyReLU(1.0), nn.Linear(2, 2), scale)
    split, x = split_with(lambda model, x: model(x - 9).mean() + model(x + 9).mean(), model)
    before = split.forward_backward(x)
    scale.negative_slope = 3.0
    assert split.forward_backward(x) == pytest.approx(model(x - 9).mean().item() + model(x + 9).mean().item()) != before


class Criterion(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor, self.step, self.first, self.history, self.cached = factor, 0, True, [], None
        self.numbers, self.draws = itertools.count(), np.random.default_rng(0)
        self.register_buffer("level", torch.ones(()))

    def forward(self, model, x):
        self.latest = value = model(x).mean()
        return value * self.factor(self, value.detach())

    def state(self):
        attributes = {name: id(value) for name, value in vars(self).items()}
        return attributes, id(self.level), len(self.history), self.draws.bit_generator.state


STATISTICS, EVENTS = {"calls": 0, "time_s": 0.0}, queue.Queue()


def counting_outside(self, value):
    STATISTICS["calls"] += 1
    return 1.0 if STATISTICS["calls"] < 100 else 2.0


def warming_up(self, value):
    self.step += 1
    return 1.0 if self.step < 100 else 2.0


def once(self, value):
    first, self.first = self.first, False
    return 2.0 if first else 1.0


def remembering(self, value):
    self.history.append(value)
    return 1.0 if len(self.history) < 100 else 2.0


def averaging(self, value):
    self.level = 0.9 * self.level + 0.1 * value
    return self.level


def from_file(self, value):
    with open(__file__) as file:  # noqa: PTH123
        return len(file.read())


@pytest.mark.wide
@pytest.mark.parametrize(
    "factor",
    [warming_up, once, remembering, averaging, from_file, lambda self, value: self.draws.beta(1, 1)],
)
def test_python_that_differs_from_step_to_step_runs_at_each_step_and_not_before(factor):
    criterion, twin = Criterion(factor), Criterion(factor)
    criterion.step = twin.step = 98
    split, x = split_with(criterion)
    assert split.plan.model.opaque
    for _ in range(3):
        assert split.forward_backward(x).item() == pytest.approx(twin(split.model, x).item())
    assert (criterion.step, len(criterion.history)) == (twin.step, len(twin.history))


@pytest.mark.parametrize(
    "factor",
    [
        lambda self, value: np.random.default_rng().beta(1, 1),
        lambda self, value: np.random.beta(1, 1),
        lambda self, value: random.Random().random(),
        lambda self, value: time.perf_counter(),
    ],
)
def test_each_step_draws_anew(factor):
    split, x = split_with(Criterion(factor))
    assert len({split.forward_backward(x).item() for _ in range(3)}) > 1


def test_a_counter_outside_the_model_counts_steps():
    split, x = split_with(Criterion(counting_outside))
    before = STATISTICS["calls"]
    for _ in range(3):
        split.forward_backward(x)
    assert STATISTICS["calls"] == before + 3


def test_an_iterator_is_refused():
    criterion = Criterion(lambda self, value: next(self.numbers))
    before = criterion.state()
    with pytest.raises(CaptureError, match="advances an iterator"):
        split_with(criterion)
    assert criterion.state() == before


def test_what_a_logger_remembers_is_not_guarded():
    logger = logging.getLogger("guards")
    guards = traced(lambda: (repr(logger), types.SimpleNamespace(_cache=None)._cache))
    logger.log(5, "between steps")
    assert guards.changed() is None


def test_a_refusal_leaves_pythons_own_functions_as_they_were():
    before = dict(vars(builtins))
    with pytest.raises(CaptureError):
        split_with(Criterion(lambda self, value: builtins.abs(next(self.numbers))))
    assert vars(builtins) == before


def cached(self, value):
    self.cached = self.cached or 2.0
    return self.cached


def logged(self, value):
    self.history.append((value, time.time()))
    return 2.0 * np.random.default_rng(0).integers(1, 2).item()


def counted(self, value):
    start_s = time.perf_counter()
    STATISTICS["calls"] += 1
    STATISTICS["time_s"] += time.perf_counter() - start_s
    STATISTICS.setdefault("losses", []).append(value)
    EVENTS.put("forward")
    tqdm.write("forward")
    return 2.0 + 0 * np.random.RandomState(0).rand() * size_of_this_file()


@functools.cache
def size_of_this_file():
    return len(Path(__file__).read_text())


@pytest.mark.parametrize("factor", [cached, logged, counted])
def test_python_that_only_caches_or_logs_is_taken_and_keeps_no_traced_tensor(factor):
    split, x = split_with(criterion := Criterion(factor))
    assert split.forward_backward(x).item() == pytest.approx(2 * split.model(x).mean().item())
    assert not criterion.history and not hasattr(criterion, "latest")
