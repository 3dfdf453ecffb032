"""Follows the user's Python instruction by instruction, to see what it reads.

Python does not show a tracer its stack. So we keep the values that the latest instructions have loaded, for as long as
those are simple ones. Any other instruction lets all of them escape. An instruction that we do not know can therefore
only add guards.
"""

import builtins
import dis
import gc
import io
import os
import random
import sys
import time
import traceback
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import date, datetime
from functools import lru_cache
from types import CodeType, FrameType, ModuleType
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
from torch import nn
from torch.overrides import TorchFunctionMode

from shardwright.torch.capture.python.reads import FOREIGN, UNKNOWN, Reads
from shardwright.torch.capture.python.trace_rules import is_logging, kind_of_module
from shardwright.torch.capture.python.writes import MISSING
from shardwright.torch.guards import Line
from shardwright.torch.source_lines import is_library

DRAWING = "draws from Python's or NumPy's random numbers"
_PLAIN_DICTS = (dict, OrderedDict, defaultdict)
_ADDING = ("append", "appendleft", "extend", "add")
_CLOCKS = [getattr(time, name + unit) for name in ("time", "monotonic", "perf_counter") for unit in ("", "_ns")]
_CLOCKS += [date, datetime]  # for their `today` and `now`
_READING = ("read", "readline", "readlines", "readinto")
# Each with the number of values on the stack that only serve the store which follows.
_LOADING_TARGETS = {"LOAD_GLOBAL": 1, "LOAD_DEREF": 1, "LOAD_ATTR": 2, "BINARY_SUBSCR": 3}
_LOOKING_UP = ("__getattribute__", "attrgetter", "methodcaller")  # by a name that is a string


class _Instruction(NamedTuple):
    operation: str
    operand: Any
    is_stored_to: bool  # it loads the target of an augmented assignment, such as `calls += 1`
    is_dropped: bool  # its result is not used


class _Get(NamedTuple):
    """The method `get` or `setdefault` of a known dict."""

    mapping: dict


class Tracer:
    def __init__(self, *roots: Any) -> None:
        self.reads = Reads(self._line)
        self.reads_clock = False
        self.file_line: Line | None = None  # where it first read a file
        self.frames: dict[CodeType, FrameType] = {}  # the first call of each function, which knows its callers
        self._dropping = self._seeding = False  # of the call that is being made: its result, and a generator's seed
        self._frame: FrameType | None = None
        self._paused = self._opens_files = False
        self._roots = roots

    @contextmanager
    def following(self) -> Iterator[None]:
        for root in self._roots:
            self.reads.reach(root)
        before, own = sys.gettrace(), sys._getframe()
        own.f_trace_opcodes = True  # Python 3.12 reports instructions only if a frame has asked before tracing starts
        lookups: dict[str, Any] = {name: self._noting(getattr(builtins, name)) for name in ("getattr", "hasattr")}
        lookups["__import__"] = self._noting_import(builtins.__import__)
        collecting = gc.isenabled()
        with mock.patch.multiple(builtins, **lookups), _PausingInKernels(self):
            gc.disable()  # it would run callbacks and finalizers that are none of the model's
            sys.settrace(self._enter)
            try:
                yield
            finally:
                sys.settrace(before)
                self._frame, self._paused = None, True
                if collecting:
                    gc.enable()

    @contextmanager
    def paused(self) -> Iterator[None]:
        following, paused, self._paused = sys.gettrace(), self._paused, True
        sys.settrace(None)
        try:
            yield
        finally:
            sys.settrace(following)
            self._paused = paused

    def stack_at(self, line: Line) -> list[FrameType]:
        """The calls that first led to the function with that line, from the innermost outwards."""
        own = (code for code in self.frames if code.co_filename == line[0])
        found = [code for code in own if any(number == line[1] for *_, number in code.co_lines())]
        return [frame for frame, _ in traceback.walk_stack(self.frames[found[0]])] if found else []

    def _line(self) -> Line:
        """Where the code is or, within Python's own library, where it was called from."""
        frame = self._frame
        while frame and frame.f_back and kind_of_module(frame.f_globals.get("__name__")) != "user":
            frame = frame.f_back
        return (frame.f_code.co_filename, frame.f_lineno) if frame else ("", 0)

    def _noting(self, lookup: Callable[..., Any]) -> Callable[..., Any]:
        def noting(owner: Any, name: str, *default: Any) -> Any:
            if not self._paused and (caller := sys._getframe(1)).f_trace_opcodes and self.reads.knows(owner):
                self._paused, self._frame = True, caller
                self.reads.escape(self.reads.attribute(owner, name))
                self._paused = False
            return lookup(owner, name, *default)

        return noting

    def _noting_import(self, load: Callable[..., Any]) -> Callable[..., Any]:
        def noting(*args: Any, **kwargs: Any) -> Any:
            module = load(*args, **kwargs)
            if not self._paused and sys._getframe(1).f_trace_opcodes:
                self._paused = True
                self.reads.escape(module, reaching=True)
                self._paused = False
            return module

        return noting

    def _enter(self, frame: FrameType, event: str, argument: Any) -> Any:
        if self._paused:
            return None
        kind = kind_of_module(frame.f_globals.get("__name__"))
        if kind == "silent" or (self._dropping and is_logging(frame.f_code.co_name, frame.f_code.co_filename)):
            self._paused, frame.f_trace_lines = True, False
            return self._resume_on_return
        if kind == "machinery" or (kind == "standard" and not (frame.f_back and frame.f_back.f_trace_opcodes)):
            return None
        if frame.f_code is random.Random.seed.__code__ and frame.f_locals["a"] is None:
            self.reads.refuse(DRAWING)
        frame.f_trace_lines, frame.f_trace_opcodes = False, True
        self.frames.setdefault(frame.f_code, frame)
        return _Frame(self, frame.f_code).event

    def _resume_on_return(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event == "return":
            if issubclass(type(argument), ModuleType):
                self.reads.escape(argument, reaching=True)
            self._paused = False
        return self._resume_on_return

    def _loaded(self, value: Any) -> Any:
        """Takes note of the functions whose results come from outside the program."""
        if value is os.urandom and not self._seeding:
            self.reads.refuse(DRAWING)
        self._opens_files |= value is io.open or issubclass(type(value), io.IOBase)
        self.reads_clock |= any(value is clock for clock in _CLOCKS)
        return value


class _Frame:
    """One call of a function. `stack` is the top of its real stack, as far as we have followed that."""

    def __init__(self, tracer: Tracer, code: CodeType) -> None:
        self.tracer, self.reads, self.code = tracer, tracer.reads, code
        self.instructions = _instructions(code)
        self.stack: list[Any] = []
        self.seeds = False  # its latest instruction has made a generator from a seed

    def event(self, frame: FrameType, event: str, argument: Any) -> Any:
        tracer = self.tracer
        if tracer._paused:
            return self.event
        tracer._paused, tracer._frame = True, frame
        try:
            if event != "opcode":
                self._let_go()
            elif instruction := self.instructions.get(frame.f_lasti):
                self._follow(frame, instruction)
        finally:
            tracer._paused = False
        return self.event

    def _follow(self, frame: FrameType, instruction: _Instruction) -> None:
        (operation, operand, is_stored_to, is_dropped), stack = instruction, self.stack
        self.tracer._dropping = is_dropped and operation.startswith("CALL")
        if operation in ("STORE_ATTR", "STORE_GLOBAL", "STORE_SUBSCR"):
            key = stack[-1] if operation == "STORE_SUBSCR" and stack else operand
            self.reads.stored.add(key if type(key) in (str, int) else None)
        if self.seeds:
            self.seeds = self.tracer._seeding = False
        if is_stored_to and operation in _LOADING_TARGETS and self._is_statistic(operation):
            self.reads.counting = True
            self._follow(frame, instruction._replace(is_stored_to=False))
            self.reads.counting = False
            del stack[-_LOADING_TARGETS[operation] :]
            return
        if operation in ("LOAD_CONST", "LOAD_SMALL_INT"):
            stack.append(operand)
        elif operation == "LOAD_GLOBAL":
            stack.append(self._global(frame, operand))
        elif operation == "LOAD_DEREF":
            stack.append(value := frame.f_locals.get(operand, UNKNOWN))
            self.reads.free_variable(operand, value)
        elif operation.startswith("LOAD_FAST"):
            stack += [frame.f_locals.get(name, UNKNOWN) for name in (operand if type(operand) is tuple else [operand])]
        elif operation == "STORE_FAST_LOAD_FAST":
            self._let_go()
            stack += [] if operand[0] == operand[1] else [frame.f_locals.get(operand[1], UNKNOWN)]
        elif operation in ("LOAD_ATTR", "LOAD_METHOD"):
            stack.append(self._attribute(self._pop(), operand))
        elif operation in ("BUILD_LIST", "BUILD_MAP") and not operand:
            stack.append(UNKNOWN)
        elif operation == "COPY" and operand <= len(stack):
            stack.append(stack[-operand])
        elif operation == "BINARY_SUBSCR":
            key = self._pop()
            stack.append(self._item(self._pop(), key))
        elif operation == "CONTAINS_OP":
            self._item(self._pop(), self._pop())
            stack.append(UNKNOWN)
        elif operation in ("STORE_FAST", "POP_TOP") or operation.endswith(("IF_NONE", "IF_NOT_NONE")):
            self._pop()
            self._let_go()
        elif operation in ("STORE_ATTR", "STORE_SUBSCR"):  # to write to an object is not to read it
            del stack[-2 if operation == "STORE_SUBSCR" else -1 :]
            self._let_go()
        elif operation == "CALL":
            self._call(operand)
        elif operation not in ("PRECALL", "PUSH_NULL", "NOP", "RESUME"):
            self._let_go()
            if operation in ("IMPORT_FROM", "LOAD_SUPER_ATTR"):
                self.reads.loose_attribute(operand)
            elif operation == "MATCH_CLASS":
                self.reads.loose_attribute("__dict__")

    def _is_statistic(self, operation: str) -> bool:
        """Whether a place that is added to may go uncounted, like a log. A module's or the loss's state may not."""
        if operation == "LOAD_ATTR":
            owner = self.stack[-1] if self.stack else UNKNOWN
            return self.reads.knows(owner) and not issubclass(type(owner), nn.Module) and not callable(owner)
        return operation != "BINARY_SUBSCR" or (len(self.stack) > 3 and _is_plain_item(*self.stack[-2:]))

    def _pop(self) -> Any:
        return self.stack.pop() if self.stack else UNKNOWN

    def _global(self, frame: FrameType, name: str) -> Any:
        self.reads.reach(frame.f_globals)
        value = self.reads.item(frame.f_globals, name, name)
        if is_library(self.code.co_filename):
            self.reads.snapshots.of_libraries.update(map(id, (frame.f_globals, value)))
        value = frame.f_builtins.get(name, UNKNOWN) if value is MISSING else value
        if value is super and self.code.co_argcount:
            self.reads.escape(frame.f_locals.get(self.code.co_varnames[0]))
        if value is globals or value is eval:
            self.reads.escape(frame.f_globals)
        return self.tracer._loaded(value)

    def _attribute(self, owner: Any, name: str) -> Any:
        if name in _READING and self.tracer._opens_files:
            self.tracer.file_line = self.tracer.file_line or self.tracer._line()
        if type(owner) is str and name.startswith("format"):
            return FOREIGN
        if not self.reads.knows(owner):
            if owner is UNKNOWN or owner is FOREIGN:
                self.reads.loose_attribute(name)
            return UNKNOWN
        if name in ("get", "setdefault") and type(owner) in _PLAIN_DICTS:
            return _Get(owner)
        if name in _ADDING and type(owner) in (list, deque, set):  # as a hook that logs does
            return UNKNOWN
        value = self.reads.attribute(owner, name)
        return UNKNOWN if value is MISSING else self.tracer._loaded(value)

    def _item(self, container: Any, key: Any) -> Any:
        if self.reads.knows(container) and _is_plain_item(container, key):
            value = self.reads.item(container, key, f"[{key!r}]")
            return UNKNOWN if value is MISSING else value
        self.reads.escape(container)
        self.reads.escape(key)
        return UNKNOWN

    def _call(self, arguments: int) -> None:
        function, *given = self.stack[-arguments - 1 :] if len(self.stack) > arguments else [UNKNOWN]
        if type(function) is _Get and given:
            item = self._item(function.mapping, given[0])
            del self.stack[-arguments - 1]
            self._let_go()
            self.stack.append(item)
            return
        if function is np.random.RandomState and given:  # it asks for entropy, and then overwrites that
            self.seeds = self.tracer._seeding = True
        elif given and (function is builtins.getattr or function is builtins.hasattr):  # they report what they read
            del self.stack[-arguments - 1 : len(self.stack) - arguments + 1]
        elif function is vars and given:
            self.reads.escape(self._attribute(given[0], "__dict__"))
        self._let_go()

    def _let_go(self) -> None:
        foreign = any(value is FOREIGN for value in self.stack)
        while self.stack:
            value = self.stack.pop()
            if foreign:
                self.reads.escape_attributes(value)
            if type(value) is str and value == "__dict__" and (own := self._looked_up_by_super()) is not None:
                self.reads.escape_attributes(own)
            elif type(value) is str and not set(_LOOKING_UP).isdisjoint(self.code.co_names):
                for name in value.split("."):
                    self.reads.loose_attribute(name)
            self.reads.escape(value.mapping if type(value) is _Get else value)

    def _looked_up_by_super(self) -> Any:
        """The method's own object, if it is the only one that the method could look a name up in."""
        names, frame = self.code.co_names, self.tracer._frame
        is_own = "super" in names and set(names).intersection(("object", *_LOOKING_UP)) == {"__getattribute__"}
        return frame.f_locals.get(self.code.co_varnames[0]) if frame and is_own and self.code.co_argcount else None


def _is_plain_item(container: Any, key: Any) -> bool:
    return type(container) in _PLAIN_DICTS and type(key) in (str, int)


class _PausingInKernels(TorchFunctionMode):
    """Stops tracing inside torch's ops, whose own Python would take most of a trace's time."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self.tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        with self.tracer.paused():
            return func(*args, **(kwargs or {}))


@lru_cache(maxsize=4096)
def _instructions(code: CodeType) -> dict[int, _Instruction]:
    """The code's instructions, by the offset that Python reports. With a large operand, that is its prefix's."""
    every = list(dis.get_instructions(code))
    stored = {each.positions for each in every if each.opname.startswith("STORE_")}
    found, start = {}, None
    for own, following in zip(every, [*every[1:], every[-1]], strict=True):
        start = own.offset if start is None else start
        if own.opname != "EXTENDED_ARG":
            operation = "BINARY_SUBSCR" if (own.opname, own.argrepr) == ("BINARY_OP", "[]") else own.opname
            adds = own.positions in stored and own.positions is not None and own.positions.col_offset is not None
            found[start], start = _Instruction(operation, own.argval, adds, following.opname == "POP_TOP"), None
    return found
