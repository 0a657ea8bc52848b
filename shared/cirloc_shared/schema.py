"""TOML and JSON documents as frozen dataclasses, with every mistake reported under its key."""

import dataclasses
import difflib
import json
import sys
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, cast, get_args, get_origin, get_type_hints

from cirloc_shared.errors import CirlocError

T = TypeVar("T")
MAX_DOCUMENT_BYTES = 16 << 20
OMIT_DEFAULT = {"omit_default": True}
"""Metadata for a field that is left out of the JSON while it has its default.

Ids are hashes of JSON. So every field that is added to a released format needs this, or the
bundles that users have would get new ids: `field(default=None, metadata=OMIT_DEFAULT)`.
"""
_hints = cache(get_type_hints)
_WORDS = {float: "a finite number", int: "a whole number", str: "text", bool: "true or false"}


def require(condition: object, key: str, problem: str) -> None:
    """Check a field in `__post_init__`. The reader adds the file and the keys above it."""
    if not condition:
        raise CirlocError(f"{key}: {problem}")


def require_name(key: str, name: str) -> None:
    good = 0 < len(name) <= 64 and name.isprintable()
    require(good, key, f"{name!r:.80} must be 1 to 64 printable characters")


def read(kind: type[T], path: Path, syntax: Literal["toml", "json"]) -> T:
    """Read the file at `path` as the dataclass `kind`."""
    with path.open("rb") as file:
        return parse(kind, file.read(MAX_DOCUMENT_BYTES + 1), syntax, str(path))


def parse(kind: type[T], data: bytes, syntax: Literal["toml", "json"], origin: str) -> T:
    """Parse `data` as the dataclass `kind`. `origin` names the data in errors.

    A class with a `FORMAT` refuses a document of a later `format` before it looks at other keys.
    """
    if len(data) > MAX_DOCUMENT_BYTES:
        raise CirlocError(f"{origin} is over {MAX_DOCUMENT_BYTES >> 20} MB: not a {syntax} file?")
    try:
        text = data.decode("utf-8-sig")
        document = tomllib.loads(text) if syntax == "toml" else json.loads(text)
    except (ValueError, RecursionError) as error:
        raise CirlocError(f"{origin} is not {syntax.upper()} in UTF-8: {error}") from error
    found = document.get("format") if isinstance(document, dict) else None
    if isinstance(found, int) and found > getattr(kind, "FORMAT", found):
        raise CirlocError(f"{origin} has format {found}, from a later cirloc; upgrade cirloc")
    try:
        return cast(T, _convert(kind, document, ""))
    except CirlocError as error:
        raise CirlocError(f"{origin}: {error}") from error


def to_json(value: Any) -> str:
    """The JSON text of a dataclass, which `parse` reads back."""
    return json.dumps(to_document(value), indent=1, allow_nan=False) + "\n"


def to_document(value: Any) -> Any:
    """A dataclass as dicts and lists, without the `OMIT_DEFAULT` fields that have their default."""
    if dataclasses.is_dataclass(value):
        items = ((field, getattr(value, field.name)) for field in dataclasses.fields(value))
        return {field.name: to_document(item) for field, item in items if not _omit(field, item)}
    if isinstance(value, dict):
        return {key: to_document(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [to_document(item) for item in value]
    return value


def _omit(field: dataclasses.Field[Any], value: Any) -> bool:
    if field.metadata != OMIT_DEFAULT:
        return False
    factory = field.default_factory
    return bool(value == (field.default if factory is dataclasses.MISSING else factory()))


def _convert(kind: Any, value: Any, key: str) -> Any:
    def expect(condition: bool, expected: str) -> None:
        if not condition:
            raise CirlocError(f"{key or 'top level'}: expected {expected}, found {value!r:.60}")

    origin, args = get_origin(kind), get_args(kind)
    if origin is UnionType or NoneType in args:
        return None if value is None else _convert(args[0], value, key)
    if origin is Literal:
        expect(value in args, " or ".join(map(repr, args)))
        return args[args.index(value)]
    if origin is tuple:
        expect(isinstance(value, list), "a list")
        kinds = [args[0]] * len(value) if args[-1] is ... else args
        expect(len(value) == len(kinds), f"a list of {len(kinds)}")
        return tuple(_convert(k, value[i], f"{key}[{i}]") for i, k in enumerate(kinds))
    if origin is dict:
        expect(isinstance(value, dict), "a table")
        return {name: _convert(args[1], item, f"{key}.{name}") for name, item in value.items()}
    if kind is float:
        expect(type(value) in (int, float) and abs(value) <= sys.float_info.max, _WORDS[kind])
        return float(value)
    if kind in _WORDS:
        expect(type(value) is kind, _WORDS[kind])
        return value
    expect(isinstance(value, dict), "a table")
    return _build(kind, value, f"{key}." if key else "")


def _build(kind: Any, table: dict[str, Any], prefix: str) -> Any:
    fields = {field.name: field for field in dataclasses.fields(kind)}
    for name in table:
        if name not in fields:
            known = difflib.get_close_matches(name.lower(), fields, 1) or fields
            raise CirlocError(f"{prefix}{name}: unknown key; did you mean {' or '.join(known)}?")
    if hasattr(kind, "completed"):  # it derives some keys from others
        with _under(prefix):
            table = kind.completed(table)
    for name, field in fields.items():
        optional = not (field.default is field.default_factory is dataclasses.MISSING)
        require(optional or name in table, prefix + name, "this key is missing")
    hints = _hints(kind)
    values = {name: _convert(hints[name], item, prefix + name) for name, item in table.items()}
    with _under(prefix):
        return kind(**values)


@contextmanager
def _under(prefix: str) -> Iterator[None]:
    try:
        yield
    except CirlocError as error:
        raise CirlocError(f"{prefix}{error}") from error
