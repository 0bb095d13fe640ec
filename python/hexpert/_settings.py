"""Checks on plain arguments, whose errors name them."""

import operator
from collections.abc import Mapping, Sequence


def either(choices: Sequence[object]) -> str:
    *others, last = map(str, choices)
    return f"{', '.join(others)} or {last}" if others else last


def choose(name: str, given: str, choices: Mapping[str, int]) -> int:
    if given not in choices:
        raise ValueError(f"{name} is {given!r}; it must be {either([*map(repr, choices)])}")
    return choices[given]


def within(name: str, given: int, least: int, most: int) -> int:
    """ctypes would cut a number down to its field without a word."""
    try:
        number = operator.index(given)
    except TypeError:
        raise TypeError(f"{name} is {type(given).__name__}; it must be int") from None
    if not least <= number <= most:
        raise ValueError(f"{name} is {number}; it must be from {least} to {most}")
    return number


def at_least(name: str, given: int, least: int) -> int:
    if given < least:
        raise ValueError(f"{name} is {given}; it must be at least {least}")
    return given


def unless_none(name: str, given: float | None) -> float | None:
    """A setting for a field in which 0 means the default, so that a real 0 can't be passed on."""
    if given == 0:
        raise ValueError(f"{name} is 0; leave it out for the default")
    return given
