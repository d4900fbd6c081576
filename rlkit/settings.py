"""Declaring settings. A field of a `Settings` dataclass is a keyword, a flag, a TOML key and their help.

The field's annotation says how its value is checked, and the string below the field is its help.
"""

import ast
import dataclasses
import functools
import inspect
import itertools
import operator
import sys
import textwrap
import typing
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from enum import Enum, auto
from pathlib import Path
from types import NoneType, SimpleNamespace, UnionType
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self, TypeVar, cast

from rlkit import checks
from rlkit.errors import UsageError

T = TypeVar("T")
Check = Callable[[str, Any], object]
"""Takes a setting's name and value. It returns the value in its declared type, or raises UsageError."""

Count = Annotated[int, checks.count]
CountOrZero = Annotated[int, checks.count_or_zero]
Seed = Annotated[int, checks.seed]
Finite = Annotated[float, checks.finite]
NonNegative = Annotated[float, checks.number]
Positive = Annotated[float, checks.positive]
Fraction = Annotated[float, checks.fraction]
Limit = Annotated[float, checks.limit]

AUTO: Any = None
"""The default of a setting that is always filled in before use, so that its type need not allow None."""


class Flag(Enum):
    """Marks a setting that is not an ordinary flag on the command line."""

    POSITIONAL = auto()
    ON_ONLY = auto()
    """A switch with no --no- form."""
    HIDDEN = auto()
    """No flag at all."""


class OnlyIf(NamedTuple):
    """Marks a setting that has an effect only if `applies(settings)`. Otherwise it must be at its default."""

    applies: Callable[[Any], object]
    reason: str
    """Completes "NAME does nothing ...". It is formatted with the settings as {0}."""


class UnusedSetting(UsageError):
    def __init__(self, message: str, name: str = "") -> None:
        super().__init__(message)
        self.name = name


class Setting(NamedTuple):
    """What one field declares."""

    name: str
    type: object
    """Its annotation, without None and without marks."""
    default: object
    """`dataclasses.MISSING` if it is required."""
    is_optional: bool
    marks: tuple[object, ...]

    def checked(self, value: object) -> object:
        return (
            None if value is None and self.is_optional else _checked(self.name, value, self.type, self.marks)
        )


@dataclasses.dataclass(frozen=True)
class Settings:
    """The base of all settings. Making one checks and converts each field."""

    section: ClassVar[str] = "options"
    """The heading that --help lists this class's fields under."""

    def __post_init__(self) -> None:
        for name, setting in self.declared().items():
            object.__setattr__(self, name, setting.checked(getattr(self, name)))

    @classmethod
    def declared(cls) -> Mapping[str, Setting]:
        return _declared(cast(type, cls))

    @classmethod
    def from_keywords(
        cls, keywords: Mapping[str, Any], what: str = "setting", also: Collection[str] = ()
    ) -> Self:
        """Answers an unknown keyword with the nearest field, or the nearest of the caller's own in `also`."""
        checks.known(what, keywords, [*cls.declared(), *also])
        return cls(**keywords)

    def as_dict(self, only: "type[Settings] | None" = None) -> dict[str, Any]:
        """Its values, or those that the base class `only` declares. Unlike `asdict`, it copies none."""
        return {name: getattr(self, name) for name in (only or self).declared()}

    def unused(self) -> dict[str, str]:
        """The settings that have no effect beside the others, each with the reason."""
        return {
            name: mark.reason.format(self)
            for name, setting in self.declared().items()
            for mark in setting.marks
            if isinstance(mark, OnlyIf) and not mark.applies(self)
        }

    def refuse_unused(self, reasons: Mapping[str, str] | None = None) -> None:
        """A default always passes, because a run writes every setting into its config.toml."""
        for name, reason in (self.unused() if reasons is None else reasons).items():
            if (value := getattr(self, name)) != self.declared()[name].default:
                raise UnusedSetting(f"{name}={value!r} does nothing {reason}, or leave it out.", name)

    def with_defaults(self, names: Iterable[str]) -> Self:
        defaults: dict[str, Any] = {name: self.declared()[name].default for name in names}
        return dataclasses.replace(self, **defaults)


def unused_unless(is_used: object, reason: str, *names: str) -> dict[str, str]:
    """Reasons for `refuse_unused` that depend on more than the settings, such as on the env's spaces."""
    return {} if is_used else dict.fromkeys(names, reason)


def made_without_unused(make: Callable[..., T], keywords: Mapping[str, object]) -> T:
    """`make(**keywords)`, dropping those that it refuses as unused. For a run that has trained with them."""
    try:
        return make(**keywords)
    except UnusedSetting as error:
        if error.name not in keywords:
            raise
        rest = {name: value for name, value in keywords.items() if name != error.name}
    return made_without_unused(make, rest)


def help_texts(kind: type[Settings]) -> dict[str, str]:
    """The string below each field. A field that is declared again without one keeps its base's."""
    found = {}
    for base in reversed(kind.__mro__[:-1]):
        with suppress(OSError):  # its source is not installed
            (definition,) = ast.parse(textwrap.dedent(inspect.getsource(base))).body
            assert isinstance(definition, ast.ClassDef)
            for statements in itertools.pairwise(definition.body):
                match statements:
                    case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                        found[name] = " ".join(text.split())
    return found


def unwrapped(annotation: object) -> tuple[object, bool, tuple[object, ...]]:
    """The plain type in an annotation, whether it allows None, and its marks, innermost first."""
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Annotated:
        plain, is_optional, marks = unwrapped(parts[0])
        return plain, is_optional, (*marks, *parts[1:])
    if origin in (typing.Union, UnionType) and NoneType in parts:
        plain, _, marks = unwrapped(functools.reduce(operator.or_, [p for p in parts if p is not NoneType]))
        return plain, True, marks
    return annotation, False, ()


def item_types(sequence_type: object, length: int) -> Sequence[object]:
    """Returns the annotation of each item of a list or tuple. A tuple may fix its own length."""
    parts = typing.get_args(sequence_type) or (object, ...)
    is_fixed = typing.get_origin(sequence_type) is tuple and parts[-1] is not Ellipsis
    return parts if is_fixed else [parts[0]] * length


@functools.cache
def _declared(kind: type) -> dict[str, Setting]:
    declared = {}
    for field in dataclasses.fields(kind):
        owners = [base for base in kind.__mro__ if field.name in inspect.get_annotations(base)]
        annotations = [unwrapped(_annotation(owner, field.name)) for owner in owners]
        # A field that is declared again for a new default, as in `lr: float = 1e-3`, keeps its base's checks.
        checking = (each for each in annotations if each[2] or typing.get_origin(each[0]) is Literal)
        plain, is_optional, marks = next(checking, annotations[0])
        default = field.default_factory() if callable(field.default_factory) else field.default
        is_optional = is_optional or annotations[0][1] or default is None
        declared[field.name] = Setting(field.name, plain, default, is_optional, marks)
    return declared


def _annotation(owner: type, name: str) -> object:
    """One that names a type which is imported only for type checking leaves its field unchecked."""
    holder = SimpleNamespace(__annotations__={name: inspect.get_annotations(owner)[name]})
    module = sys.modules.get(owner.__module__)
    try:
        return typing.get_type_hints(holder, vars(module) if module else {}, include_extras=True)[name]
    except NameError:
        return object


_CHECKS_BY_TYPE: dict[object, Check] = {
    bool: checks.flag,
    int: checks.integer,
    float: checks.real,
    str: checks.text,
    Path: lambda name, value: Path(checks.path(name, value)),
}


def _checked(name: str, value: object, plain: object, marks: Iterable[object]) -> object:
    """Checks among the marks take the place of the type's own. A value of an unknown type passes."""
    origin, parts = typing.get_origin(plain), typing.get_args(plain)
    if own_checks := [mark for mark in marks if callable(mark)]:
        return functools.reduce(lambda checked, check: check(name, checked), own_checks, value)
    if origin is Literal:
        return checks.choice(name, value, parts)
    if origin is tuple:
        items = checks.sequence(name, value)
        if len(kinds := item_types(plain, len(items))) != len(items):
            raise UsageError(f"{name} takes {len(kinds)} values, not {len(items)}")
        return tuple(
            _checked(f"each of {name}", item, *unwrapped(kind)[::2])
            for item, kind in zip(items, kinds, strict=True)
        )
    return _CHECKS_BY_TYPE[plain](name, value) if plain in _CHECKS_BY_TYPE else value
