"""Starting worker processes, and making sure that they end."""

import multiprocessing
import multiprocessing.util
import os
import signal
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing import resource_tracker
from multiprocessing.process import BaseProcess
from typing import Any

import psutil

from rlkit.output import tolerant_output
from rlkit.system import signals, uses_linux_apis

# BLAS libraries read these once, when they load. Without them, each worker starts one thread per core.
_ONE_THREAD = dict.fromkeys(
    ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"), "1"
)
# multiprocessing starts Python with -c, which imports from the current folder before it gets our sys.path.
_SAFE_PATH = {"PYTHONSAFEPATH": "1"}
_PATH_AT_IMPORT = os.pathsep.join(map(os.path.abspath, sys.path))
_process_lifetime = ExitStack()


def start_process(name: str, target: Callable[..., None], *args: object) -> BaseProcess:
    """Run `target(*args)` in a process that dies with this one.

    It never uses fork, which is unsafe once CUDA or a thread pool is running.
    """
    context: Any = multiprocessing.get_context("forkserver" if uses_linux_apis() else "spawn")
    variables, server_variables = dict(os.environ) | _ONE_THREAD, {}
    if uses_linux_apis():
        # Workers share the fork server's import of torch and rlkit, which saves time and memory. The server
        # does not inherit our sys.path, so pass it the path from which rlkit was imported here.
        context.set_forkserver_preload(["rlkit"])
        server_variables = {"PYTHONPATH": _PATH_AT_IMPORT}
    start_resource_tracker()
    with environment(_ONE_THREAD | _SAFE_PATH | server_variables), tolerant_output():
        # Not a daemon, because an env may start processes of its own.
        process: BaseProcess = context.Process(name=name, target=_run, args=(variables, target, args))
        process.start()
    # At exit, multiprocessing joins its children. That hangs if Ctrl-C interrupted closing a stuck child.
    multiprocessing.util.Finalize(process, _kill_if_running, (weakref.ref(process),), exitpriority=1)
    return process


def start_resource_tracker() -> None:
    """Start multiprocessing's resource tracker safely. Call this before creating named shared memory.

    The tracker itself ignores only Ctrl-C and SIGTERM, so it is started with the other stopping signals
    blocked.
    """
    if sys.platform != "win32":
        with signals.blocked(), environment(_SAFE_PATH):
            resource_tracker.ensure_running()


@contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables temporarily, for the processes that are started in the block."""
    previous = {key: os.environ[key] for key in variables if key in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for key in variables:
            del os.environ[key]
        os.environ.update(previous)


def is_running(process: BaseProcess) -> bool:
    """Like `is_alive`, but still correct after the fork server is killed and its children show code 255."""
    if process.exitcode == 255:
        with suppress(psutil.Error):
            return psutil.Process(process.pid).status() != psutil.STATUS_ZOMBIE
    return process.exitcode is None


def kill_tree(process: BaseProcess) -> None:
    """Kill a process and all of its descendants."""
    with suppress(psutil.Error):
        root = psutil.Process(process.pid)
        for member in (*root.children(recursive=True), root):
            with suppress(psutil.Error):
                member.kill()


def _kill_if_running(reference: Callable[[], BaseProcess | None]) -> None:
    with suppress(ValueError):  # the process object has been closed
        if (process := reference()) and is_running(process):
            kill_tree(process)


def _run(variables: dict[str, str], target: Callable[..., None], args: tuple[object, ...]) -> None:
    # The environment inherited from the fork server is stale, because it dates from the server's start.
    os.environ.clear()
    os.environ.update(variables)
    # A scheduler signals every process of a job, but only the parent should react. Use a no-op handler,
    # because an env's subprocesses would inherit SIG_IGN. It is never removed, so it also covers the exit.
    _process_lifetime.enter_context(signals.handled(lambda _: None))
    _die_with_parent()
    with tolerant_output():
        target(*args)


def _die_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    if sys.platform == "linux" and uses_linux_apis():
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
