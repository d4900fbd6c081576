"""Starting worker processes, and making sure that they end."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import psutil

from rlkit.system import use_linux_means

# BLAS libraries read these once, as they load. Unset, each worker starts a thread for every core.
_ONE_THREAD = dict.fromkeys(
    ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"), "1"
)


def start_process(name: str, target: Callable[..., None], *args: Any) -> BaseProcess:
    """Run `target(*args)` in a process that dies with this one.

    Never by fork, which is unsafe once CUDA or a thread pool is running.
    """
    context: Any = multiprocessing.get_context("forkserver" if use_linux_means() else "spawn")
    variables, for_server = dict(os.environ) | _ONE_THREAD, {}
    if use_linux_means():
        # The workers then share one import of torch and rlkit, in time and in memory. The server does not
        # get our sys.path, so it is told where this very rlkit is, and to pass over the current folder.
        context.set_forkserver_preload(["rlkit"])
        paths = str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")
        for_server = {"PYTHONPATH": os.pathsep.join(filter(None, paths)), "PYTHONSAFEPATH": "1"}
    with environment(_ONE_THREAD | for_server):
        # Not a daemon, because an env may start processes of its own.
        process: BaseProcess = context.Process(name=name, target=_run, args=(variables, target, args))
        process.start()
    return process


@contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    """These environment variables, for the processes that are started in the block."""
    before = {key: os.environ[key] for key in variables if key in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for key in variables:
            del os.environ[key]
        os.environ.update(before)


def is_running(process: BaseProcess) -> bool:
    """`is_alive` is wrong once a signal has ended the fork server: all its children then show code 255."""
    if process.exitcode == 255:
        with suppress(psutil.Error):
            return psutil.Process(process.pid).status() != psutil.STATUS_ZOMBIE
    return process.exitcode is None


def kill_tree(process: BaseProcess) -> None:
    """Kill a process, and whatever it started."""
    with suppress(psutil.Error):
        root = psutil.Process(process.pid)
        for member in (*root.children(recursive=True), root):
            with suppress(psutil.Error):
                member.kill()


def _run(variables: dict[str, str], target: Callable[..., None], args: tuple[Any, ...]) -> None:
    # The fork server's own environment dates from its start.
    os.environ.clear()
    os.environ.update(variables)
    # The parent decides what these mean: a scheduler sends them to every process of a job. The
    # programs that an env runs lose a handler, unlike SIG_IGN, and its forks are rid of it here.
    for number in (signal.SIGINT, signal.SIGTERM):
        before = signal.signal(number, lambda *_: None)
        if sys.platform != "win32":
            os.register_at_fork(after_in_child=partial(signal.signal, number, before))
    _die_with_parent()
    target(*args)


def _die_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    if sys.platform == "linux" and use_linux_means():
        import fcntl

        # The kernel kills this process and its children when the parent's end of the pipe closes.
        # Unlike the thread below, that works while an env is stuck in C code that holds the GIL.
        os.setpgrp()
        pipe = parent.sentinel
        fcntl.fcntl(pipe, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(pipe, fcntl.F_SETFL, fcntl.fcntl(pipe, fcntl.F_GETFL) | os.O_ASYNC)

    def watch() -> None:
        parent.join()
        kill_tree(multiprocessing.current_process())

    threading.Thread(target=watch, name="rlkit-parent-watch", daemon=True).start()
