"""Reads a pickle as inert data.

Python's unpickler is never used. This interpreter has no way to import or call anything: a class
or function becomes a `Global`, and calling one makes a `PickledCall` that records its arguments.
"""

import io
import pickletools
import warnings
from dataclasses import dataclass, field
from typing import Any

from fpqcli.checkpoints.containers.files import File
from fpqcli.errors import DamagedError


@dataclass(frozen=True, slots=True)
class Global:
    """The name of a class or function that a pickle refers to. It is never imported."""

    module: str
    name: str


@dataclass(eq=False, slots=True, repr=False)
class PickledCall:
    """An object that was not built: the call that would make it, and its contents."""

    function: Any
    args: tuple[Any, ...]
    state: Any = None
    items: dict[Any, Any] = field(default_factory=dict)
    appended: list[Any] = field(default_factory=list)

    @property
    def name(self) -> str:
        """The name of the class or function, or "" if that is itself the result of a call."""
        return self.function.name if isinstance(self.function, Global) else ""

    @property
    def attributes(self) -> dict[Any, Any]:
        """The object's attributes by name, from both its `__dict__` and its slots."""
        parts = (
            self.state if isinstance(self.state, tuple) and len(self.state) == 2 else [self.state]
        )
        return {key: value for p in parts if isinstance(p, dict) for key, value in p.items()}


@dataclass(eq=False, slots=True, repr=False)
class Persistent:
    """A reference to something outside the pickle."""

    key: Any


_LITERALS = frozenset(
    """INT BININT BININT1 BININT2 LONG LONG1 LONG4 STRING BINSTRING SHORT_BINSTRING BINBYTES
    SHORT_BINBYTES BINBYTES8 BYTEARRAY8 UNICODE SHORT_BINUNICODE BINUNICODE BINUNICODE8 FLOAT
    BINFLOAT NONE""".split()  # noqa: SIM905
)


def attributes(node: object) -> dict[Any, Any]:
    """Returns a pickled object's attributes, or an empty table for anything else."""
    return node.attributes if isinstance(node, PickledCall) else {}


def sizes(value: object) -> object:
    """Unwraps a pickled torch.Size to its tuple, and returns anything else unchanged."""
    return (
        value.args[0]
        if isinstance(value, PickledCall) and value.name == "Size" and value.args
        else value
    )


def load(file: File, stream: io.BytesIO, references: list[Persistent] | None = None) -> Any:
    """Reads one pickle and leaves the stream after it. Its persistent ids join `references`."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return _Machine([] if references is None else references).run(stream)
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError) as error:
        raise DamagedError(file, f"its pickle is unreadable ({str(error)[:100]})") from None


class _Machine:
    def __init__(self, references: list[Persistent]) -> None:
        self.references = references
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.memo: dict[int, Any] = {}

    def run(self, stream: io.BytesIO) -> Any:
        stack, memo = self.stack, self.memo
        argument: Any
        for opcode, argument, _ in pickletools.genops(stream):
            name = opcode.name
            if name in _LITERALS:
                stack.append(argument)
            elif name.endswith("PUT"):
                memo[argument] = stack[-1]
            elif name.endswith("GET"):
                stack.append(memo[argument])
            elif name == "MARK":
                self.marks.append(len(stack))
            else:
                self.step(name, argument)
        return stack.pop()

    def step(self, name: str, argument: Any) -> None:
        stack = self.stack
        match name:
            case "TUPLE":
                stack.append(tuple(self.since_mark()))
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(self.last(int(name[-1]))))
            case "EMPTY_TUPLE":
                stack.append(())
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                function, args, *_ = self.last(3 if name == "NEWOBJ_EX" else 2)
                stack.append(PickledCall(function, args if isinstance(args, tuple) else ()))
            case "NEWTRUE" | "NEWFALSE":
                stack.append(name == "NEWTRUE")
            case "BINPERSID" | "PERSID":
                stack.append(Persistent(stack.pop() if name == "BINPERSID" else argument))
                self.references.append(stack[-1])
            case "MEMOIZE":
                self.memo[len(self.memo)] = stack[-1]
            case "EMPTY_DICT":
                stack.append({})
            case "EMPTY_LIST" | "EMPTY_SET":
                stack.append([])
            case "LIST" | "FROZENSET":
                stack.append(self.since_mark())
            case "DICT" | "SETITEM" | "SETITEMS":
                flat = self.last(2) if name == "SETITEM" else self.since_mark()
                if name == "DICT":
                    stack.append({})
                target = stack[-1].items if isinstance(stack[-1], PickledCall) else stack[-1]
                target.update(zip(map(_key, flat[0::2]), flat[1::2], strict=True))
            case "APPEND" | "APPENDS" | "ADDITEMS":
                values = self.last(1) if name == "APPEND" else self.since_mark()
                target = stack[-1].appended if isinstance(stack[-1], PickledCall) else stack[-1]
                target.extend(values)
            case "GLOBAL":
                stack.append(Global(*argument.split(" ", 1)))
            case "STACK_GLOBAL":
                stack.append(Global(*map(str.strip, self.last(2))))
            case "BUILD":
                state = stack.pop()
                stack[-1].state = state
            case "INST":
                stack.append(PickledCall(Global(*argument.split(" ", 1)), tuple(self.since_mark())))
            case "OBJ":
                function, *args = self.since_mark()
                stack.append(PickledCall(function, tuple(args)))
            case "EXT1" | "EXT2" | "EXT4":
                stack.append(Global("copyreg", f"extension {argument}"))
            case "POP":
                (self.marks if self.marks[-1:] == [len(stack)] else stack).pop()
            case "POP_MARK":
                self.since_mark()
            case "DUP":
                stack.append(stack[-1])
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _:
                raise ValueError(f"it uses {name}")

    def last(self, count: int) -> list[Any]:
        if len(self.stack) < count:
            raise ValueError("its stack underflows")
        return self.take(len(self.stack) - count)

    def since_mark(self) -> list[Any]:
        return self.take(self.marks.pop())

    def take(self, start: int) -> list[Any]:
        values = self.stack[start:]
        del self.stack[start:]
        return values


def _key(value: Any) -> Any:
    """Hashing a deeply nested tuple would overflow the C stack, so only flat ones are keys."""
    flat = value if isinstance(value, tuple) else (value,)
    simple = all(isinstance(part, str | int | float | bytes | PickledCall | None) for part in flat)
    return value if simple else PickledCall(None, (value,))
