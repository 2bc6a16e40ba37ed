"""Dataclasses to and from strict JSON values, derived from their type hints.

A missing field takes its default and an unknown one is ignored, so adding a field needs no new format version.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import types
import typing
from collections.abc import Callable
from typing import Any

Convert = Callable[[Any], Any]

# JSON has no such numbers, and a browser refuses Python's bare spelling of them.
NON_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}


def encode_float(value: Any) -> float | str:
    number = float(value)
    if math.isfinite(number):
        return number
    return "NaN" if math.isnan(number) else "Infinity" if number > 0 else "-Infinity"


def _decode_float(value: Any) -> float:
    if type(value) is float:
        return value
    if type(value) is str and value in NON_FINITE:
        return NON_FINITE[value]
    return float(_exactly(int, value))


def _exactly(kind: type, value: Any) -> Any:
    if type(value) is not kind:
        raise ValueError(f"expected {kind.__name__}, received {type(value).__name__}")
    return value


def _is_dataclass(hint: Any) -> bool:
    return dataclasses.is_dataclass(hint)


def _optional(hint: Any) -> Any:
    """`X` for `X | None`, and `None` for any other hint."""
    if typing.get_origin(hint) not in (types.UnionType, typing.Union):
        return None
    (inner,) = (each for each in typing.get_args(hint) if each is not type(None))
    return inner


def _each(hint: Any, converter: Callable[[Any], Convert]) -> Convert:
    """Converts the items of a `tuple[X, ...]` or a `tuple[X, Y]` into a list."""
    arguments = typing.get_args(hint)
    if arguments[-1] is Ellipsis:
        item = converter(arguments[0])
        return lambda values: [item(value) for value in values]
    items = [converter(each) for each in arguments]
    return lambda values: [item(value) for item, value in zip(items, values, strict=True)]


@functools.cache
def field_hints(kind: Any) -> dict[str, Any]:
    hints = typing.get_type_hints(kind)
    return {each.name: hints[each.name] for each in dataclasses.fields(kind)}


@functools.cache
def encoder(hint: Any) -> Convert:
    """The function that turns a value of type `hint` into JSON values. It accepts NumPy scalars too."""
    if (inner := _optional(hint)) is not None:
        convert = encoder(inner)
        return lambda value: None if value is None else convert(value)
    if _is_dataclass(hint):
        members = [
            (each.name, each.default, encoder(field_hints(hint)[each.name])) for each in dataclasses.fields(hint)
        ]
        return lambda value: {
            name: convert(member)
            for name, default, convert in members
            if (member := getattr(value, name)) is not None or default is not None
        }
    if typing.get_origin(hint) is tuple:
        return _each(hint, encoder)
    if typing.get_origin(hint) is dict:
        item = encoder(typing.get_args(hint)[1])
        return lambda values: {str(key): item(value) for key, value in values.items()}
    simple: dict[type, Convert] = {float: encode_float, int: int, bool: bool, str: str}
    return simple[hint]


def _is_repeated(hint: Any) -> bool:
    """A run's setup, findings and the like are mostly the same from one record to the next."""
    return _is_dataclass(typing.get_args(hint)[0] if typing.get_origin(hint) is tuple else _optional(hint) or hint)


def _remembering(convert: Convert) -> Convert:
    """`convert`, which gives its last result again for an equal value. That saves both time and memory."""
    last: tuple[Any, Any] = (object(), None)

    def remembering(value: Any) -> Any:
        nonlocal last
        pair = last  # Another thread may replace it.
        if pair[0] != value:
            pair = last = (value, convert(value))
        return pair[1]

    return remembering


@functools.cache
def decoder(hint: Any) -> Convert:
    """The inverse of `encoder(hint)`. It raises `ValueError` or `TypeError` on a value of another shape."""
    if (inner := _optional(hint)) is not None:
        convert = decoder(inner)
        return lambda value: None if value is None else convert(value)
    if _is_dataclass(hint):
        members = {
            name: _remembering(decoder(each)) if _is_repeated(each) else decoder(each)
            for name, each in field_hints(hint).items()
        }
        floats = frozenset(float_fields(hint))
        # Most members are finite numbers, which skip the call.
        return lambda value: hint(
            **{
                name: member if type(member) is float and name in floats else members[name](member)
                for name, member in _exactly(dict, value).items()
                if name in members
            }
        )
    if typing.get_origin(hint) is tuple:
        items = _each(hint, decoder)
        return lambda values: tuple(items(_exactly(list, values)))
    if typing.get_origin(hint) is dict:
        item = decoder(typing.get_args(hint)[1])
        return lambda values: {key: item(value) for key, value in _exactly(dict, values).items()}
    return _decode_float if hint is float else functools.partial(_exactly, hint)


def float_fields(kind: Any) -> tuple[str, ...]:
    """The names of a dataclass's fields that hold one measured number."""
    return tuple(name for name, hint in field_hints(kind).items() if _optional(hint) is float)
