"""Arrays as the operators see them, and the checks that turn them into the library's views."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

from ._library import Type, kernels
from ._settings import either

FLOATS = {"float32": Type.F32, "float16": Type.F16, "bfloat16": Type.BF16}
BLOCK = 256  # a multiple of every format's block

Fields = dict[str, Any]
Shape = Sequence[int | str]  # a name stands for any length


class Array(Protocol):
    """A NumPy array or a PyTorch tensor."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> Any: ...


ArrayT = TypeVar("ArrayT", bound=Array)


class Late(NamedTuple):
    """Eight bytes that are known only when a plan runs: the address of an array, an integer, or an
    address in scratch memory. As the type of an operator's parameter, it is an integer that may
    change without a new plan."""

    kind: Literal["array", "integer", "scratch"]
    place: int
    """Among a call's arguments and then its results; or the offset in scratch memory."""


def format_named(name: str, number: int) -> Type:
    try:
        return Type(int(number))
    except ValueError:
        raise ValueError(f"{name} is {number}, which is no supported GGUF type") from None


def alignment_of(kind: Type) -> int:
    return {Type.F32: 4, Type.MXFP4: 1, Type.NVFP4: 1, Type.F8_E4M3: 1}.get(kind, 2)


def float_named(name: str, dtype: str) -> str:
    if dtype not in FLOATS:
        raise TypeError(f"{name} is {dtype}; it must be {either([*FLOATS])}")
    return dtype


@dataclass
class View:
    """All that a plan depends on in an array. Strides are in bytes."""

    name: str
    address: Late
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    item_size: int
    alignment: int = 1  # that the address needs, which each call may miss

    def refuse(self, reason: str) -> ValueError:
        return ValueError(f"{self.name} {reason}")

    def expect(self, *shapes: Shape) -> tuple[int, ...]:
        for shape in shapes:
            if len(shape) == len(self.shape) and all(
                isinstance(wanted, str) or wanted == found
                for wanted, found in zip(shape, self.shape, strict=True)
            ):
                return self.shape
        allowed = either([f"[{', '.join(map(str, shape))}]" for shape in shapes])
        raise self.refuse(f"has shape {list(self.shape)}; it must be {allowed}")

    def expect_dtype(self, *dtypes: str) -> None:
        if self.dtype not in dtypes:
            raise TypeError(f"{self.name} is {self.dtype}; it must be {either(dtypes)}")

    def float_type(self) -> Type:
        return FLOATS[float_named(self.name, self.dtype)]

    def step(self, axis: int) -> int:
        """An axis's stride, or 0 where it has no second entry."""
        if self.shape[axis] <= 1 or 0 in self.shape:
            return 0
        if self.strides[axis] < 0:
            raise self.refuse("has a negative stride; make a contiguous copy")
        return self.strides[axis]

    def packed_size(self, axes: int) -> int:
        """The bytes of the last few axes, which must be contiguous."""
        size = self.item_size
        for axis in range(-1, -axes - 1, -1):
            if self.shape[axis] > 1 and self.strides[axis] != size and 0 not in self.shape:
                part = "last dimension" if axes == 1 else f"last {axes} dimensions"
                where = f" in its {part}" if axes < len(self.shape) else ""
                raise self.refuse(f"must be contiguous{where}")
            size *= self.shape[axis]
        return size

    def outer_step(self, inner_axes: int) -> int:
        """One stride for all axes before the contiguous last few. 0 only if there is one entry."""
        size, step, entries = self.packed_size(inner_axes), 0, 1
        if 0 in self.shape:
            return 0
        for axis in reversed(range(len(self.shape) - inner_axes)):
            if self.shape[axis] > 1:
                step = step or self.step(axis)
                if step < size or self.step(axis) != step * entries:
                    raise self.refuse("overlaps itself or is unevenly spaced; make it contiguous")
                entries *= self.shape[axis]
        return step

    def packed(self, dtype: str, *shapes: Shape) -> Late:
        self.expect_dtype(dtype)
        self.expect(*shapes)
        self.packed_size(len(self.shape))
        return self.address

    def matrix(self) -> Fields:
        """As an hx_matrix, with the last axis for its columns."""
        return {"data": self.address, "type": self.float_type(), "row_stride": self.outer_step(1)}

    def row_values(self, number: int | None, name: str) -> int:
        """How many values the last axis holds. It puts up with a symbolic length."""
        if self.dtype != "uint8" or number is None:
            return self.shape[-1]
        size: int = kernels().hx_type_bytes(format_named(name, number), BLOCK)
        return self.shape[-1] * BLOCK // size

    def row_format(self, number: int | None, name: str) -> tuple[Type, int]:
        """The format of the last axis, and how many values it holds. `name` is the number's."""
        self.expect_dtype(*FLOATS, "uint8")
        if self.dtype != "uint8":
            if number is not None and number != FLOATS[self.dtype]:
                kind = format_named(name, number).name
                raise TypeError(f"{self.name} is {self.dtype}; {kind} blocks must be uint8")
            return FLOATS[self.dtype], self.shape[-1]
        if number is None:
            raise TypeError(f"{self.name} is uint8, so {name} must give the format of its blocks")
        found, values = format_named(name, number), self.row_values(number, name)
        if kernels().hx_type_bytes(found, values) != self.shape[-1]:
            raise self.refuse(f"has rows of {self.shape[-1]} bytes: no whole {found.name} blocks")
        self.alignment = alignment_of(found)
        return found, values

    def tensor(self, kind: Type | None = None, written: bool = False) -> Fields:
        """As an hx_tensor, from [batch, tokens, heads, size] or [tokens, heads, size]."""
        self.packed_size(1)
        steps = [self.step(axis) for axis in range(len(self.shape) - 1)]
        if written and 0 not in self.shape:
            end = self.packed_size(1)
            for step, length in sorted(zip(steps, self.shape, strict=False)):
                if length > 1 and step < end:
                    raise self.refuse("overlaps itself, so it can't be written in place")
                end += step * (length - 1)
        return {
            "data": self.address,
            "type": self.float_type() if kind is None else kind,
            "batch_stride": steps[0] if len(steps) == 3 else 0,
            "token_stride": steps[-2],
            "head_stride": steps[-1],
        }


def view(array: Array) -> View:
    """Inside an operator's planning function, every array is a View."""
    assert isinstance(array, View)
    return array


def optional(array: Array | None, dtype: str, *shapes: Shape) -> Late | None:
    return None if array is None else view(array).packed(dtype, *shapes)
