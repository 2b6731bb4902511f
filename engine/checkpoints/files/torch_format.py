"""The tensors of a `torch.save` file: walks the pickle's containers and points each tensor at its ZIP record."""

from typing import Any

from worldreel.engine.checkpoints.files import pickles
from worldreel.engine.checkpoints.files.archive import Record, read_records
from worldreel.engine.checkpoints.files.pickles import Global, Node
from worldreel.engine.checkpoints.files.sources import Source
from worldreel.engine.checkpoints.files.tensors import DTYPES, Checkpoint, StoredTensor, is_count, is_shape, span
from worldreel.engine.errors import InputError

MAX_DEPTH = 100
MAX_NAME = 4096
STORAGE_DTYPES = {dtype.storage: name for name, dtype in DTYPES.items()}
ORDERED_DICT = Global("collections", "OrderedDict")


class Unreadable(Exception):
    """One tensor cannot be read; the others may be."""


def list_torch_file(source: Source) -> Checkpoint:
    records = read_records(source)
    if "byteorder" in records and records["byteorder"].read() != b"little":
        raise InputError(f"{source.name} was saved on a big-endian machine, which is not supported")
    data = records["data.pkl"].read()
    checkpoint = Checkpoint(source.name, [source], checksums=records["data.pkl"].crc32 is not None)
    try:
        TensorFinder(checkpoint, records, steps=100_000 + len(data)).visit(pickles.parse(data), ())
    except pickles.RunsCode as call:
        raise InputError(f"{source.name} tries to run code: its pickle calls {str(call)!r}. Nothing was run") from None
    except ValueError as error:
        raise InputError(f"{source.name} is damaged: its pickle cannot be read ({error})") from None
    return checkpoint


def is_tensor(value: Any) -> bool:
    maker = value.maker if isinstance(value, Node) else None
    return isinstance(maker, Global) and maker.module.startswith("torch.") and maker.name.startswith("_rebuild_")


def label(key: Any) -> str:
    if isinstance(key, str | int | float):
        return str(key)
    if type(key) is tuple:
        return ",".join(str(part) if isinstance(part, str | int) else "?" for part in key[:8])
    return "None" if key is None else "?"


class TensorFinder:
    def __init__(self, checkpoint: Checkpoint, records: dict[str, Record], steps: int) -> None:
        self.checkpoint = checkpoint
        self.records = records
        self.steps = steps  # containers can be shared, so a short pickle can spell an endless tree
        self.closed: set[int] = set()  # containers being visited, and those known to hold no tensor

    def visit(self, value: Any, path: tuple[Any, ...]) -> bool:
        """Add the tensors under a value, and say whether there were any."""
        self.steps -= 1
        if self.steps < 0 or len(path) > MAX_DEPTH:
            raise ValueError("its containers are nested or repeated beyond reason")
        if is_tensor(value):
            self.add(".".join(map(label, path)) or "tensor", value)
            return True
        if id(value) in self.closed or not (isinstance(value, Node) or type(value) is tuple):
            return False
        self.closed.add(id(value))
        found = [self.visit(child, (*path, key)) for key, child in self.children(value)]
        if any(found):
            self.closed.remove(id(value))
        return any(found)

    def children(self, value: Any) -> list[tuple[Any, Any]]:
        if not isinstance(value, Node):
            return list(enumerate(value))
        if value.maker == ORDERED_DICT:
            return value.items
        if isinstance(value.maker, Global) and not value.items:
            self.checkpoint.foreign.add(str(value.maker))
        return value.items  # subclasses of dict and list have some too

    def add(self, name: str, node: Node) -> None:
        if len(name) > MAX_NAME:
            raise ValueError(f"a tensor's name is longer than {MAX_NAME} characters")
        tensors, unreadable = self.checkpoint.tensors, self.checkpoint.unreadable
        try:
            if tensors.pop(name, None) or name in unreadable:
                raise Unreadable("two entries have this dotted name")
            tensors[name] = self.describe(name, node)
        except Unreadable as why:
            unreadable[name] = str(why)

    def describe(self, name: str, node: Node) -> StoredTensor:
        maker, args = node.maker, node.args
        for _ in range(2):  # a tensor subclass or a tensor with attributes, and nn.Parameter, wrap a plain one
            match maker, args:
                case Global(name="_rebuild_from_type_v2"), (inner, _, tuple() as inner_args, _):
                    maker, args = inner, inner_args
                case Global(name="_rebuild_parameter" | "_rebuild_parameter_with_state"), (Node() as data, *_):
                    maker, args = data.maker, data.args
        match maker, args:
            case Global(name="_rebuild_tensor_v2"), (storage, offset, shape, stride, _, _, *flags):
                record, dtype = self.storage(name, storage)
            case Global(name="_rebuild_tensor_v3"), (storage, offset, shape, stride, _, _, Global(_, dtype), *flags):
                record, _ = self.storage(name, storage)
            case Global(name=kind), _:
                raise Unreadable(f"it is not a plain dense tensor ({kind.removeprefix('_rebuild_')!r})")
            case _:
                raise ValueError(f"tensor {name!r} is malformed")
        if dtype not in DTYPES:
            raise Unreadable(f"its type {dtype!r} is not supported")
        if any(flags):
            raise Unreadable("it is a lazily conjugated or negated view")
        if not (is_count(offset) and is_shape(shape) and is_shape(stride) and len(shape) == len(stride)):
            raise ValueError(f"tensor {name!r} has a malformed shape")
        tensor = StoredTensor(name, dtype, shape, stride, offset, record)
        if tensor.numel and (offset + span(shape, stride)) * tensor.itemsize > record.size:
            raise ValueError(f"tensor {name!r} reaches past the end of record {record.record!r}")
        return tensor

    def storage(self, name: str, node: Any) -> tuple[Record, str]:
        match node:
            case Node(maker=pickles.PERSISTENT, args=(("storage", Global(name=kind), str() as key, *_),)):
                if f"data/{key}" not in self.records:
                    raise ValueError(f"tensor {name!r} needs the missing record {'data/' + key!r}")
                return self.records[f"data/{key}"], STORAGE_DTYPES.get(kind, kind)
        raise ValueError(f"tensor {name!r} has no storage")
