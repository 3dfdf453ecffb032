"""Reads a pickle as data. Nothing that it names is imported or called: a call is only written down."""

import pickletools
from dataclasses import dataclass, field
from typing import Any

from shardwright.core.errors import InputError

MAX_OPCODES = 20_000_000
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_LITERALS = ("int", "long", "float", "str", "bytes", "bytes_or_str", "bytearray", "int_or_bool")
_DATA_MODULES = ("torch", "numpy", "_codecs", "collections", "datetime", "copyreg", "copy_reg", "argparse")
_DATA_BUILTINS = ("set", "frozenset", "dict", "list", "tuple", "slice", "range", "complex", "bytes", "bytearray")
_SETTINGS = ("partial", "_compile", "getattr")  # how saved hyperparameters name a function, a regex or a method


@dataclass(frozen=True)
class Global:
    module: str
    name: str


@dataclass(eq=False, repr=False)
class Object:
    """What a call would have made. A dict is one too, since hashing its keys could take any time."""

    maker: Global
    args: tuple[Any, ...] = ()
    state: Any = None
    items: list[tuple[Any, Any]] = field(default_factory=list)
    elements: list[Any] = field(default_factory=list)

    def fields(self) -> dict[str, Any]:
        """The object's attributes."""
        states = self.state if isinstance(self.state, tuple) else (self.state,)
        pairs = (pair for state in states if isinstance(state, Object) for pair in state.items)
        return {key: value for key, value in pairs if isinstance(key, str)}


DICT, LIST, PERSISTENT = Global("builtins", "dict"), Global("builtins", "list"), Global("pickle", "persistent")


def read_pickle(stream: Any, where: object) -> tuple[Any, int]:
    """The next pickle in the stream, and how many opcodes it had."""
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[int, Any] = {}

    def pop(count: int | None = None) -> list[Any]:
        """That many values, or all since the last mark."""
        start = marks.pop() if count is None else len(stack) - count
        if start < 0:
            raise ValueError("an opcode lacks its operands")
        values, stack[start:] = stack[start:], []
        return values

    argument: Any
    for count, (opcode, argument, _) in enumerate(pickletools.genops(stream)):
        if count > MAX_OPCODES:
            raise InputError(f"{where}: its pickle is past the limit of {MAX_OPCODES:,} opcodes.")
        match opcode.name:
            case "BINPUT" | "LONG_BINPUT" | "PUT" | "MEMOIZE":
                memo[len(memo) if argument is None else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET" | "GET":
                stack.append(memo[argument])
            case "MARK":
                marks.append(len(stack))
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(pop(int(opcode.name[5:]) if opcode.name[5:] else None)))
            case "EMPTY_DICT":
                stack.append(Object(DICT))
            case "EMPTY_LIST" | "EMPTY_SET" | "LIST" | "FROZENSET":
                stack.append(Object(LIST, elements=[] if opcode.name.startswith("EMPTY") else pop()))
            case "SETITEM" | "SETITEMS" | "DICT":
                values = pop(2 if opcode.name == "SETITEM" else None)
                if opcode.name == "DICT":
                    stack.append(Object(DICT))
                stack[-1].items += zip(values[::2], values[1::2], strict=True)
            case "APPEND" | "APPENDS" | "ADDITEMS":
                values = pop(1 if opcode.name == "APPEND" else None)
                stack[-1].elements += values
            case "GLOBAL" | "STACK_GLOBAL":
                module, name = argument.split(" ", 1) if argument else pop(2)
                stack.append(Global(module + "", name + ""))  # the sums refuse anything but strings
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                maker, args, *_ = pop(3 if opcode.name == "NEWOBJ_EX" else 2)
                _refuse_calls(maker, opcode.name, where)
                stack.append(Object(maker, tuple(args)))
            case "BUILD":
                (state,) = pop(1)
                stack[-1].state = state
            case "BINPERSID":
                stack.append(Object(PERSISTENT, tuple(stack.pop())))
            case "POP" | "POP_MARK":
                pop(1 if opcode.name == "POP" else None)
            case "PROTO" | "FRAME" | "STOP":
                pass
            case name if name in _CONSTANTS:
                stack.append(_CONSTANTS[name])
            case _ if not opcode.stack_before and opcode.stack_after and opcode.stack_after[0].name in _LITERALS:
                stack.append(argument)
            case name:
                raise InputError(f"{where}: its pickle uses the opcode {name}, which no checkpoint needs.")
    return stack[-1], count


def _refuse_calls(maker: Any, opcode: str, where: object) -> None:
    """Refuses a call that builds no data. We would not run it, but the user should know that torch.load would."""
    if not isinstance(maker, Global):
        raise InputError(f"{where} is not plain data: its pickle calls the result of a call. Nothing was run.")
    package = maker.module.partition(".")[0]
    builds = opcode != "REDUCE" or (maker.name.rpartition(".")[2].lstrip("_")[:1].isupper() and package != "subprocess")
    if not (builds or package in _DATA_MODULES or maker.name in (*_DATA_BUILTINS, *_SETTINGS)):
        raise InputError(f"{where} is not plain data: its pickle calls {maker.module}.{maker.name}. Nothing was run.")
