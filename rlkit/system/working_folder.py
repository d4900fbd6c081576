"""Keeping the working folder that envs choose apart from the user's."""

import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class WorkingFolder:
    """Simulators often change the working folder. Inside `active()` it is the one that they last chose,
    and outside it is the user's. Until an env changes it, nothing is changed here either."""

    def __init__(self) -> None:
        self._users: str | None = None
        self._envs: str | None = None

    @contextmanager
    def active(self) -> Iterator[None]:
        self._enter()
        try:
            yield
        finally:
            self._leave()

    def has_moved(self) -> bool:
        """Inside `active()`: whether the envs are somewhere else than the user."""
        return _present() != self._users

    def outside(self, function: Callable[P, T]) -> Callable[P, T]:
        """The user's `function`, which runs in the user's folder though it is called inside `active()`."""

        def call(*args: P.args, **kwargs: P.kwargs) -> T:
            self._leave()
            try:
                return function(*args, **kwargs)
            finally:
                self._enter()

        return call

    def lend(self, env: Any) -> Any:
        """`env`, for a function that runs `outside`. Its methods, such as `render`, run in its own folder."""
        return _LentEnv(env, self) if self.has_moved() else env

    def _enter(self) -> None:
        self._users = _present()
        _change_to(self._envs)

    def _leave(self) -> None:
        present = _present()
        self._envs = None if present == self._users else present
        if present != self._users:
            _change_to(self._users)


class _LentEnv:
    def __init__(self, env: Any, folder: WorkingFolder) -> None:
        self.__env, self.__folder = env, folder

    def __getattr__(self, name: str) -> Any:
        value = getattr(self.__env, name)
        return self.__folder.active()(value) if inspect.ismethod(value) else value

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is one of the env itself."""
        return next, (iter([self.__env]),)


def _present() -> str | None:
    """None if it has been deleted, as an env's scratch folder is when the env closes."""
    try:
        return os.getcwd()
    except FileNotFoundError:
        return None


def _change_to(folder: str | None) -> None:
    if folder:
        with suppress(FileNotFoundError):
            os.chdir(folder)
