"""A pickle read as plain data: where `pickle` would import and call, this writes down the name and the arguments.

`pickletools` parses the opcodes. `pickle.Unpickler` is not used even with a restricted `find_class`, because a few
damaged bytes can make it allocate gigabytes for its memo or overflow the C stack while hashing a key.
"""

import pickletools
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Global(NamedTuple):
    module: str
    name: str

    def __str__(self) -> str:
        return f"{self.module}.{self.name}"


@dataclass(eq=False, repr=False)
class Node:
    """A dictionary, list or set, or whatever calling `maker` with `args` would have made."""

    maker: "Global | Node | None" = None
    args: tuple[Any, ...] = ()
    items: list[tuple[Any, Any]] = field(default_factory=list)  # (key or index, value); keys are never hashed

    def extend(self, values: list[Any]) -> "Node":
        self.items += list(enumerate(values, len(self.items)))
        return self

    def update(self, flat: list[Any]) -> "Node":
        self.items += zip(flat[::2], flat[1::2], strict=True)
        return self


PERSISTENT = Global("pickle", "persistent_load")
CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}

# Nothing is ever called, so safety does not rest on these lists. They tell the user that the file is hostile.
HOSTILE_MODULES = {
    *("os", "posix", "nt", "sys", "subprocess", "commands", "pty", "shutil", "runpy", "importlib", "ctypes"),
    *("socket", "urllib", "requests", "webbrowser", "pickle", "_pickle", "marshal", "code", "pdb", "timeit", "pip"),
}
HOSTILE_BUILTINS = {"eval", "exec", "execfile", "compile", "open", "print", "input", "breakpoint", "__import__"}


class RunsCode(Exception):
    """The pickle asks for a call that no saved object needs."""


def parse(data: bytes) -> Any:
    """The pickle's value, made of Node, Global, tuples and scalars. Raises ValueError if it is damaged."""
    machine = Machine()
    try:
        for opcode, argument, _ in pickletools.genops(data):
            machine.step(opcode.name, argument)
        return machine.stack.pop()
    except (LookupError, OverflowError) as error:
        raise ValueError("it refers to a value that it has not made") from error


def call(maker: Any, args: Any) -> Node:
    if not isinstance(maker, Global | Node) or type(args) is not tuple:
        raise ValueError("it has a malformed call")
    if isinstance(maker, Global):
        builtin = maker.module in ("builtins", "__builtin__", "io", "_io")
        if maker.module.partition(".")[0] in HOSTILE_MODULES or (builtin and maker.name in HOSTILE_BUILTINS):
            raise RunsCode(str(maker))
    return Node(maker, args)


class Machine:
    def __init__(self) -> None:
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.memo: dict[int, Any] = {}

    def take(self, count: int | None = None) -> list[Any]:
        """Pop `count` values, or all since the last mark."""
        start = self.marks.pop() if count is None else len(self.stack) - count
        if not 0 <= start <= len(self.stack):
            raise IndexError
        values = self.stack[start:]
        del self.stack[start:]
        return values

    def container(self) -> Node:
        if not isinstance(self.stack[-1], Node):
            raise ValueError("it adds items to a value that holds none")
        return self.stack[-1]

    def step(self, opcode: str, argument: Any) -> None:
        match opcode:
            case "PUT" | "BINPUT" | "LONG_BINPUT":
                self.memo[argument] = self.stack[-1]
            case "MEMOIZE":
                self.memo[len(self.memo)] = self.stack[-1]
            case "MARK":
                self.marks.append(len(self.stack))
            case "SETITEM" | "SETITEMS":
                values = self.take(2 if opcode == "SETITEM" else None)
                self.container().update(values)
            case "APPEND" | "APPENDS" | "ADDITEMS":
                values = self.take(1 if opcode == "APPEND" else None)
                self.container().extend(values)
            case "BUILD" | "POP":  # an object's attributes are its own business
                self.take(1)
            case "POP_MARK":
                self.take()
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _:
                self.stack.append(self.value(opcode, argument))

    def value(self, opcode: str, argument: Any) -> Any:
        match opcode:
            case "GET" | "BINGET" | "LONG_BINGET":
                return self.memo[argument]
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                return tuple(self.take(None if opcode == "TUPLE" else int(opcode[-1])))
            case "REDUCE" | "NEWOBJ":
                return call(*self.take(2))
            case "NEWOBJ_EX":
                return call(*self.take(3)[:2])
            case "BINPERSID":
                return Node(PERSISTENT, tuple(self.take(1)))
            case "EMPTY_DICT" | "EMPTY_LIST" | "EMPTY_SET":
                return Node()
            case "LIST" | "FROZENSET":
                return Node().extend(self.take())
            case "DICT":
                return Node().update(self.take())
            case "DUP":
                return self.stack[-1]
            case "GLOBAL":
                return Global(*argument.partition(" ")[::2])
            case "STACK_GLOBAL":
                module, name = self.take(2)
                if not isinstance(module, str) or not isinstance(name, str):
                    raise ValueError("it names a class with something other than text")
                return Global(module, name)
            case "INST" | "OBJ" | "PERSID" | "EXT1" | "EXT2" | "EXT4" | "NEXT_BUFFER" | "READONLY_BUFFER":
                raise ValueError(f"it uses the opcode {opcode}, which torch.save does not write")
        return CONSTANTS.get(opcode, argument)  # all that is left are numbers, text and bytes
