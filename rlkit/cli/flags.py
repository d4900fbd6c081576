"""Flags and their help, made from the fields of a `Settings` class."""

import argparse
import dataclasses
import inspect
import itertools
import re
import typing
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from pathlib import Path
from types import UnionType
from typing import Any, Literal, NamedTuple, NoReturn, TypeVar

from rlkit import checks, sb3_names
from rlkit.algos.schedules import Function, Linear
from rlkit.errors import UsageError
from rlkit.settings import Flag, Setting, Settings, help_texts, item_types, unwrapped

S = TypeVar("S", bound=Settings)

# argparse takes -1e3 for a flag, unless it has a space in front.
_NEGATIVE_NUMBER = re.compile(r"-(inf|\.?\d[\d_.]*(e[-+]?\d+)?)", re.IGNORECASE)
_METAVARS: dict[object, str] = {
    int: "N",
    int | dict[str, int]: "N",
    float: "X",
    Path: "PATH",
    float | Linear | Function: "SCHEDULE",
}


class Option(NamedTuple):
    """A setting as the command line and the docs show it."""

    setting: Setting
    table: str
    """"agent" or "algo" for a setting of theirs, and otherwise empty."""
    section: str
    help: str

    @property
    def flags(self) -> list[str]:
        prefix, name = f"--{self.table}{'.' * bool(self.table)}", self.setting.name.replace("_", "-")
        has_opposite = self.setting.type is bool and Flag.ON_ONLY not in self.setting.marks
        return [prefix + name, *[f"{prefix}no-{name}"] * has_opposite]

    @property
    def metavar(self) -> str:
        kind = _item_type(self.setting) or self.setting.type
        if typing.get_origin(kind) is Literal:
            return "{" + ",".join(map(str, typing.get_args(kind))) + "}"
        return "KEY=VALUE" if typing.get_origin(kind) is Mapping else _METAVARS.get(kind, "NAME")


def parse(kind: type[S], args: Sequence[str], command: str) -> S:
    return kind(**typed_values(kind, args, command))


def typed_values(
    kind: type[Settings],
    args: Sequence[str],
    command: str,
    defaults: Settings | None = None,
    tables: Mapping[str, Settings] | None = None,
    skips_unknown: bool = False,
) -> dict[str, Any]:
    """The settings that `args` give, and no others, in the form of a config file.

    Each of `tables` gets flags such as --algo.lr. The help shows their values, and those of `defaults`.
    """
    tables, wants_help = tables or {}, not skips_unknown and bool({"-h", "--help"} & set(args))
    options = list(options_of(kind, defaults, with_help=wants_help))
    for table, settings in tables.items():
        options += options_of(type(settings), settings, table, wants_help)
    parser = _Parser(f"rlkit {command}", inspect.getdoc(kind), options, add_help=not skips_unknown)
    lists = {option.flags[0] for option in options if _takes_a_list(option.setting)}
    found, unknown = parser.parse_known_args([word for arg in args for word in _normalized(arg, lists)])
    if unknown and not skips_unknown:
        _refuse(unknown[0].strip(), options, command)
    values: dict[str, Any] = {table: {} for table in tables}
    for option in options:
        if (words := vars(found).get(option.flags[0])) is not None:
            (values[option.table] if option.table else values)[option.setting.name] = _value(option, words)
    return values


def options_of(
    kind: type[Settings], values: Settings | None = None, table: str = "", with_help: bool = True
) -> Iterator[Option]:
    """The help ends with the default: the value in `values` if that differs, or else the declared one."""
    texts = help_texts(kind) if with_help else {}
    for name, setting in kind.declared().items():
        if Flag.HIDDEN in setting.marks:
            continue
        text, value = texts.get(name, ""), getattr(values, name, setting.default)
        is_described = "Default:" in text and value == setting.default
        if (
            with_help
            and not is_described
            and Flag.ON_ONLY not in setting.marks
            and (shown := _as_text(value))
        ):
            text = f"{text.partition('Default:')[0].strip()} Default: {shown}.".strip()
        owner = next(base for base in kind.__mro__ if name in inspect.get_annotations(base))
        yield Option(setting, table, getattr(owner, "section", Settings.section), text)


class _Parser(argparse.ArgumentParser):
    def __init__(self, prog: str, about: str | None, options: Sequence[Option], add_help: bool) -> None:
        super().__init__(prog, None, about, formatter_class=_Formatter, add_help=add_help, allow_abbrev=False)
        sections = {Settings.section: self.add_argument}
        usage = [prog]
        for option in options:
            setting, text = option.setting, option.help.replace("%", "%%")
            is_required = setting.default is dataclasses.MISSING
            is_mapping = typing.get_origin(setting.type) is Mapping
            if option.section not in sections:
                sections[option.section] = self.add_argument_group(option.section).add_argument
            add = sections[option.section]
            if Flag.POSITIONAL in setting.marks:
                nargs = "*" if _item_type(setting) else None
                usage.append(setting.name.upper() + " ..." * bool(nargs))
                # argparse would take a name that begins with dashes for a flag.
                add(setting.name, nargs=nargs, metavar=setting.name.upper(), help=text).dest = option.flags[0]
            elif setting.type is bool:
                # One with an automatic state also takes True, False or None, which the help leaves out.
                takes_a_word = setting.is_optional and not option.help
                add(
                    *option.flags,
                    dest=option.flags[0],
                    action=_Switch,
                    nargs="?" if takes_a_word else 0,
                    help=text,
                )
            else:
                usage += [option.flags[0], option.metavar] * is_required
                add(
                    *option.flags,
                    dest=option.flags[0],
                    action="extend" if is_mapping else "store",
                    nargs="*" if _takes_a_list(setting) else None,
                    required=is_required,
                    metavar=option.metavar,
                    help=text,
                )
        self.usage = " ".join([*usage, "[OPTIONS]"])

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See: {self.prog} --help")


class _Formatter(argparse.RawDescriptionHelpFormatter):
    def __init__(self, prog: str) -> None:
        super().__init__(prog, max_help_position=32)


class _Switch(argparse.Action):
    """As `BooleanOptionalAction`, which would spell --algo.no-compile as --no-algo.compile."""

    def __call__(self, _: object, found: argparse.Namespace, word: object, flag: str | None = None) -> None:
        is_opposite = flag != self.option_strings[0]
        if word and is_opposite:
            raise UsageError(f"{flag} takes no value, but got {word!r}")
        setattr(found, self.dest, word or not is_opposite)


def _normalized(arg: str, list_flags: Collection[str]) -> list[str]:
    if not arg.startswith("--"):
        return [f" {arg}" if _NEGATIVE_NUMBER.fullmatch(arg) else arg]
    flag, equals, value = arg.partition("=")
    if equals and (flag := flag.replace("_", "-")) in list_flags:  # after `=`, argparse takes only one value
        return [flag, *_normalized(value, ())]
    return [flag.replace("_", "-") + equals + value]


def _refuse(word: str, options: Sequence[Option], command: str) -> NoReturn:
    flag = word.partition("=")[0]
    if not flag.startswith("-"):
        raise UsageError(f"{word!r} belongs to no flag. See: rlkit {command} --help")
    name = flag.lstrip("-").rpartition(".")[2].replace("-", "_")
    by_name = {option.setting.name: option.flags[0] for option in options}
    if flag.startswith("--no-") and "." in flag:
        flag_as_meant = flag.replace("--no-", "--", 1).replace(".", ".no-", 1)
        by_name[name] = flag_as_meant if any(flag_as_meant in each.flags for each in options) else ""
    meant = by_name.get(name) or checks.nearest(flag, [each for option in options for each in option.flags])
    hint = f"Did you mean {meant!r}?" if meant else f"See: rlkit {command} --help"
    raise UsageError(f"Unknown flag {flag}. {sb3_names.explain(name, by_name) or hint}")


def _takes_a_list(setting: Setting) -> bool:
    return typing.get_origin(setting.type) in (Mapping, tuple, list)


def _item_type(setting: Setting) -> object:
    """That of a tuple's or list's items. None for any other setting."""
    is_sequence = typing.get_origin(setting.type) in (tuple, list)
    return unwrapped(typing.get_args(setting.type)[0])[0] if is_sequence else None


def _value(option: Option, words: bool | str | list[str]) -> object:
    """Numbers are read here. Everything else stays text, which the setting's own check converts."""
    setting = option.setting
    if isinstance(words, bool):
        return words
    if setting.is_optional and words in ("None", ["None"]):
        return None
    if isinstance(words, str):
        return _read(option.flags[0], words, setting.type)
    if not _item_type(setting):
        return words
    # Words beyond a tuple's fixed length are kept, for the setting's check to refuse.
    kinds = itertools.chain(item_types(setting.type, len(words)), itertools.repeat(str))
    return [
        _read(option.flags[0], word, unwrapped(kind)[0]) for word, kind in zip(words, kinds, strict=False)
    ]


def _read(flag: str, word: str, kind: object) -> object:
    word = word.strip() if _NEGATIVE_NUMBER.fullmatch(word.strip()) else word
    if kind is bool:
        return {"true": True, "false": False}.get(word.lower(), word)
    if typing.get_origin(kind) is Literal:
        return {str(choice): choice for choice in typing.get_args(kind)}.get(word, word)
    for member in typing.get_args(kind) if isinstance(kind, UnionType) else ():
        with suppress(UsageError):
            if not isinstance(value := _read(flag, word, member), str):
                return value
    if kind not in (int, float):
        return word
    try:
        number = Decimal(word)  # which, unlike a float, holds a large seed exactly
        if kind is float:
            return float(number)
        if abs(number) < 2**64 and number % 1 == 0:
            return int(number)
    except (InvalidOperation, ValueError):
        pass
    wanted = "a whole number, such as 1000, 1_000 or 1e3" if kind is int else "a number"
    raise UsageError(f"{flag}: {word!r} is not {wanted}")


def _as_text(value: object) -> str:
    """A default as it would be typed. Empty if there is none to show."""
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, Mapping):
        return " ".join(f"{key}={part}" for key, part in value.items())
    if isinstance(value, tuple | list):
        return " ".join(map(_as_text, value))
    if isinstance(value, float):
        return f"{value:g}"
    return "" if value is None or value is dataclasses.MISSING else str(value)
