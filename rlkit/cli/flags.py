"""Reading flags into a dataclass."""

import argparse
from collections.abc import Mapping, Sequence
from dataclasses import field, is_dataclass, make_dataclass
from decimal import Decimal, InvalidOperation
from typing import Any, TypeVar

import tyro
from tyro.constructors import ConstructorRegistry, PrimitiveConstructorSpec, PrimitiveTypeInfo

from rlkit import checks, sb3_names
from rlkit.algos.schedules import Linear, Schedule, as_schedule
from rlkit.errors import UsageError

T = TypeVar("T")

_REGISTRY = ConstructorRegistry()


def whole_number(text: str) -> int:
    """Counts may be typed 1e6 or 1_000_000."""
    try:
        number = Decimal(text)
        if abs(number) < 2**64 and number % 1 == 0:
            return int(number)
    except InvalidOperation:
        pass
    raise ValueError(f"{text!r} is not a whole number, such as 1000, 1_000 or 1e3")


@_REGISTRY.primitive_rule
def _rule(info: PrimitiveTypeInfo) -> PrimitiveConstructorSpec[Any] | None:
    if info.type is int:
        return _one_word("INT", whole_number, int)
    if info.type in (Schedule, Schedule | None):
        return _one_word("SCHEDULE", lambda text: as_schedule("it", text), (float, Linear, type(None)))
    return None


def _one_word(metavar: str, read: Any, kinds: Any) -> PrimitiveConstructorSpec[Any]:
    return PrimitiveConstructorSpec(
        nargs=1,
        metavar=metavar,
        instance_from_str=lambda words: read(words[0]),
        is_instance=lambda value: isinstance(value, kinds),
        str_from_instance=lambda value: [str(value)],
    )


def with_tables(kind: type, **defaults: Any) -> Any:
    """`kind` with a group of flags for each of these settings, whose classes depend on other flags."""
    tables = [(name, type(part), field(default=part)) for name, part in defaults.items()]
    return make_dataclass("Flags", tables, bases=(kind,), frozen=True, namespace={"__doc__": kind.__doc__})


def take_pairs(args: Sequence[str], flag: str) -> tuple[list[str], list[str]]:
    """The other flags, and the KEY=VALUE pairs of every use of this one. tyro keeps only the last use."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument(
        *{flag, "--" + flag[2:].replace("-", "_")}, dest="pairs", nargs="*", action="extend", default=[]
    )
    found, rest = parser.parse_known_args(args)
    return rest, found.pairs


def parse(
    kind: type[T], args: Sequence[str], prog: str, renamed: Mapping[str, str] | None = None, **options: Any
) -> T:
    """Exits with code 2 and a message on a bad flag. `renamed` maps fields to flags of another name."""
    for flag in (arg.partition("=")[0] for arg in args if arg.startswith("--")):
        _refuse_sb3_name(flag, options.get("default", kind), renamed or {})
    parsed: T = tyro.cli(kind, args=args, prog=prog, registry=_REGISTRY, **options)
    return parsed


def _refuse_sb3_name(flag: str, settings: Any, renamed: Mapping[str, str]) -> None:
    """tyro would offer the flag that is spelled most alike, which is often another setting."""
    flags = {name: renamed.get(name, name) for name in checks.field_names(settings)}
    for table in ("agent", "algo"):
        if is_dataclass(part := getattr(settings, table, None)):
            flags |= {name: f"{table}.{name}" for name in checks.field_names(part)}
    name = flag[2:].rpartition(".")[2].replace("-", "_")
    spelled = {key: "--" + path.replace("_", "-") for key, path in flags.items()}
    if name not in flags and (answer := sb3_names.explain(name, spelled)):
        raise UsageError(f"Unknown flag {flag}. {answer}")
