"""Makes an operator of a planning function: one that checks views and settings, and fills a plan.

The function's annotations give the operator's parameters, and its schema in PyTorch. A named tuple
stands for its fields, so callers pass one unpacked."""

import numbers
import typing
from collections.abc import Callable, Iterator, Sequence
from importlib.util import find_spec
from operator import itemgetter
from types import NoneType, UnionType
from typing import Any, NamedTuple

import numpy as np

from . import _numpy
from ._plan import Plan, ShapesOnly, Traced
from ._view import Array, Late, View

_torch: Any = None
if find_spec("torch"):
    from . import _torch

MOST_PLANS = 4096  # of one operator; past that, it starts afresh
RECENT_PLANS = 8  # enough for the different matrices of a layer

# A parameter's type in a schema, and what Python may pass for it.
_SETTINGS: dict[object, tuple[str, Any]] = {
    int: ("SymInt", numbers.Integral),
    Late: ("SymInt", numbers.Integral),
    float: ("float", numbers.Real),
    bool: ("bool", (numbers.Integral, np.bool_)),
    str: ("str", str),
    tuple[float, ...]: ("float[]", (tuple, list)),
}
Getter = Callable[[Sequence[Any]], tuple[Any, ...]]


class Parameter(NamedTuple):
    name: str
    kind: Any  # Array, a key of _SETTINGS, or a named tuple
    optional: bool
    fields: list["Parameter"]


def _parameters(owner: Any, prefix: str = "", optional: bool = False) -> Iterator[Parameter]:
    for name, hint in typing.get_type_hints(owner).items():
        if name not in ("plan", "return"):
            is_union = typing.get_origin(hint) in (typing.Union, UnionType)
            kind = next(k for k in typing.get_args(hint) if k is not NoneType) if is_union else hint
            kind = Array if kind is View else kind
            is_group = kind is not Array and kind not in _SETTINGS
            fields = _parameters(kind, f"{name}.", is_union) if is_group else ()
            # A group's first array goes by the group's name: "gate", and not "gate.data".
            label = prefix[:-1] if name == "data" else prefix + name
            yield Parameter(label, kind, optional or is_union, list(fields))


def _getter(indices: list[int]) -> Getter:
    """itemgetter, but with a tuple for any number of indices."""
    if len(indices) > 1:
        return itemgetter(*indices)
    return itemgetter(slice(indices[0], indices[0] + 1) if indices else slice(0))


class Recognizer(NamedTuple):
    """Tells whether a call fits a plan, for much less than making and looking up a key."""

    others_of: Getter
    others: tuple[Any, ...]
    """The settings, and None for each array that is left out."""
    tensors_of: Getter
    fits: Callable[..., bool]
    plan: Plan


def backend_of(array: object, name: str) -> Any:
    if _torch and isinstance(array, _torch.ARRAY):
        return _torch
    if isinstance(array, _numpy.ARRAY):
        return _numpy
    raise TypeError(f"{name} is {type(array).__name__}; it must be a NumPy array or a tensor")


class Operator:
    def __init__(self, planner: Callable[..., None], returns: str, writes: tuple[str, ...]) -> None:
        self._planner, self._returns, self._writes = planner, returns, writes
        self._nested = list(_parameters(planner))
        self._flat = [field for p in self._nested for field in p.fields or [p]]
        self._plans: dict[object, Plan] = {}
        self._recognizers: dict[Plan, Recognizer] = {}
        self._recent: tuple[Recognizer, ...] = ()

        def where(test: Callable[[Parameter], bool]) -> list[int]:
            return [index for index, parameter in enumerate(self._flat) if test(parameter)]

        self._arrays = _getter(where(lambda p: p.kind is Array))
        self._settings = _getter(where(lambda p: p.kind not in (Array, Late)))
        self._late = where(lambda p: p.kind is Late)
        self._written = where(lambda p: p.name in writes)
        if _torch:
            name, run = planner.__name__.lstrip("_"), lambda *args: self._run(_torch, args)
            self.registered = _torch.register(name, self._schema(), run, self._trace)

    def __call__(self, *args: Any) -> Any:
        first = args[0]
        if _torch and isinstance(first, _torch.ARRAY):
            return self.registered(*args) if _torch.is_traced(first) else self._run(_torch, args)
        return self._run(backend_of(first, self._flat[0].name), args)

    def _run(self, backend: Any, args: tuple[Any, ...]) -> Any:
        first, plan = args[0], None
        try:
            for others_of, others, tensors_of, fits, recent in self._recent:
                if others_of(args) == others and fits(*tensors_of(args)):
                    plan = recent
                    break
        except (ValueError, RuntimeError):  # an array, where none was expected, can't be compared
            pass
        if plan is None:
            if getattr(first, "is_meta", False):
                return self._trace(*args)
            plan = self._look_up(backend, args)
        for index in self._late:
            if type(word := args[index]) is not int or not -(2**63) <= word < 2**63:
                args = (*args[:index], self._setting(self._flat[index], word), *args[index + 1 :])

        if self._returns == "Tensor":
            result = plan.allocators[0](first)
            plan.run((*args, result))
            return result
        results = [allocate(first) for allocate in plan.allocators]
        plan.run((*args, *results))
        if self._written:
            backend.mark_written([args[i] for i in self._written if args[i] is not None])
        return results or None

    def _look_up(self, backend: Any, args: tuple[Any, ...]) -> Plan:
        try:
            key = (self._settings(args), *backend.signatures(self._arrays(args)))
            plan = self._plans.get(key)
        except (AttributeError, TypeError):  # planning names the argument, if one is at fault
            return self._plan(backend, args)
        if plan is None:
            if len(self._plans) >= MOST_PLANS:
                self._plans, self._recognizers = {}, {}
            plan = self._plans[key] = self._plan(backend, args)
        if backend is _torch and _torch.TensorGuards:
            self._recent = (self._recognizer(plan, args), *self._recent[: RECENT_PLANS - 1])
        return plan

    def _recognizer(self, plan: Plan, args: tuple[Any, ...]) -> Recognizer:
        """A guard is stricter than a key, so a plan may need a new one: in inference mode, say."""
        known = self._recognizers.get(plan)
        if known is None or not known.fits(*known.tensors_of(args)):
            given = [i for i, p in enumerate(self._flat) if p.kind is Array and args[i] is not None]
            others_of = _getter([i for i in range(len(args)) if i not in given + self._late])
            tensors_of = _getter(given)
            fits = _torch.guard(tensors_of(args))
            known = Recognizer(others_of, others_of(args), tensors_of, fits, plan)
            self._recognizers[plan] = known
        return known

    def _plan(self, backend: Any, args: tuple[Any, ...]) -> Plan:
        arrays, checked = {}, []
        for parameter, given in zip(self._flat, args, strict=True):
            if given is None and parameter.optional:
                pass
            elif parameter.kind is not Array:
                given = self._setting(parameter, given)
            elif isinstance(given, backend.ARRAY):
                arrays[parameter.name] = given
            else:
                found, first = type(given).__name__, self._flat[0].name
                raise TypeError(
                    f"{parameter.name} is {found}; it must be {backend.KIND}, as {first} is"
                )
            checked.append(given)
        queue = backend.queue_for(arrays, self._writes)
        described = self._describe(backend, checked)
        views = [view for view in described if isinstance(view, View)]
        plan = Plan(queue, backend.address_of, views, len(args))
        self._planner(plan, *self._regroup(described))
        plan.allocators = [backend.allocator(result, args[0]) for result in plan.results]
        return plan

    @staticmethod
    def _setting(parameter: Parameter, given: Any) -> Any:
        name, kind = parameter.name, parameter.kind
        if not isinstance(given, _SETTINGS[kind][1]):
            wanted = "int" if kind is Late else kind.__name__
            raise TypeError(f"{name} is {type(given).__name__}; it must be {wanted}")
        given = int(given) if kind is Late else kind(given)
        if kind in (int, Late) and not -(2**63) <= given < 2**63:
            raise ValueError(f"{name} is {given}, which does not fit 64 bits")
        return given

    def _describe(self, backend: Any, args: Sequence[Any]) -> list[Any]:
        described = list(args)
        for index, (name, kind, _, _) in enumerate(self._flat):
            if kind is Late:
                described[index] = Late("integer", index)
            elif kind is Array and args[index] is not None:
                described[index] = backend.describe(name, Late("array", index), args[index])
        return described

    def _regroup(self, flat: list[Any]) -> Iterator[Any]:
        values = iter(flat)
        for parameter in self._nested:
            if not parameter.fields:
                yield next(values)
            else:
                fields = [next(values) for _ in parameter.fields]
                is_absent = parameter.optional and fields[0] is None
                yield None if is_absent else parameter.kind(*fields)

    def _trace(self, *args: Any) -> Any:
        try:
            self._planner(ShapesOnly(), *self._regroup(self._describe(_torch, args)))
        except Traced as traced:
            results = [_torch.allocator(result, args[0])(args[0]) for result in traced.args]
        return results[0] if self._returns == "Tensor" else results or None

    def _schema(self) -> str:
        declared = []
        for index, (name, kind, optional, _) in enumerate(self._flat):
            spelled = "Tensor" if kind is Array else _SETTINGS[kind][0]
            spelled += f"(a{index}!)" * (name in self._writes) + "?" * optional
            declared.append(f"{spelled} {name.replace('.', '_')}")
        return f"({', '.join(declared)}) -> {self._returns}"


def operator(
    returns: str = "Tensor", writes: tuple[str, ...] = ()
) -> Callable[[Callable[..., None]], Operator]:
    """`returns` is "Tensor", "Tensor[]" or "()". `writes` names the arrays that change in place."""
    return lambda planner: Operator(planner, returns, writes)


def dtype_name(dtype: object) -> str | None:
    """The name of a NumPy or PyTorch type, or of the one that a string names."""
    if dtype is None or isinstance(dtype, str):
        return dtype
    return dtype.__name__ if isinstance(dtype, type) else str(dtype).replace("torch.", "")
