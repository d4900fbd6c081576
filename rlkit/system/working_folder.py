"""Keeping the envs' working folder separate from the user's."""

import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class WorkingFolder:
    """Switches between the user's working folder and the envs', because simulators often change it.

    Inside `active()` the working folder is the one that the envs last chose, and outside it is the user's.
    This class changes nothing until an env changes the folder.
    """

    def __init__(self) -> None:
        self._user_folder: str | None = None
        self._env_folder: str | None = None

    @contextmanager
    def active(self) -> Iterator[None]:
        self._enter()
        try:
            yield
        finally:
            self._leave()

    def has_moved(self) -> bool:
        """Returns whether the envs' folder differs from the user's. Call it inside `active()`."""
        return _current_folder() != self._user_folder

    def outside(self, function: Callable[P, T]) -> Callable[P, T]:
        """Wraps `function` so that it runs in the user's folder when it is called inside `active()`."""

        def call(*args: P.args, **kwargs: P.kwargs) -> T:
            self._leave()
            try:
                return function(*args, **kwargs)
            finally:
                self._enter()

        return call

    def lend(self, env: object) -> Any:
        """Wraps `env` for use `outside`, so that its methods, such as `render`, run in the envs' folder."""
        return _LentEnv(env, self) if self.has_moved() else env

    def _enter(self) -> None:
        self._user_folder = _current_folder()
        _change_to(self._env_folder)

    def _leave(self) -> None:
        current = _current_folder()
        self._env_folder = None if current == self._user_folder else current
        if current != self._user_folder:
            _change_to(self._user_folder)


class _LentEnv:
    def __init__(self, env: object, folder: WorkingFolder) -> None:
        self.__env, self.__folder = env, folder

    def __getattr__(self, name: str) -> object:
        value = getattr(self.__env, name)
        return self.__folder.active()(value) if inspect.ismethod(value) else value

    def __reduce__(self) -> tuple[object, ...]:
        """Copying or pickling the wrapper produces the env itself, without the wrapper."""
        return next, (iter([self.__env]),)


def _current_folder() -> str | None:
    """Returns None if the folder has been deleted, as an env's scratch folder is when the env closes."""
    try:
        return os.getcwd()
    except FileNotFoundError:
        return None


def _change_to(folder: str | None) -> None:
    if folder:
        with suppress(FileNotFoundError):
            os.chdir(folder)
