"""Starting a local Ray instance that is confined to this machine, or joining a cluster."""

import atexit
import importlib
import os
import shutil
import signal
import site
import sys
import tempfile
from pathlib import Path
from types import ModuleType

from rlkit import checks, private_apis
from rlkit.errors import UsageError
from rlkit.system import signals
from rlkit.system.processes import environment
from rlkit.system.resources import usable_cores

_QUIET = {"RAY_USAGE_STATS_ENABLED": "0"}


def cluster_address(given: str | None) -> str | None:
    address = given or os.environ.get("RAY_ADDRESS")
    return None if address == "local" else address


def start_ray(address: str | None = None) -> ModuleType:
    """Returns the `ray` module, connected. If your program has called `ray.init`, that connection is used.

    With an `address` or RAY_ADDRESS, it joins that cluster and ships rlkit to it. Otherwise it starts Ray on
    loopback, with no dashboard, no usage reports and no requests to cloud metadata addresses.
    """
    ray = checks.extra("ray", '"ray[tune]"')
    if ray.is_initialized():
        return ray
    if address := cluster_address(address):
        packages = [importlib.import_module(name) for name in ("rlkit", "rlkit_envs")]
        try:
            with environment(_QUIET):
                ray.init(address, runtime_env={"py_modules": packages})
        except (ConnectionError, ValueError) as error:
            raise UsageError(f"Cannot join the Ray cluster at {address}: {error}") from None
        return ray
    # Even with usage reports off, a Ray head queries three clouds' metadata services unless this file is in
    # its home folder. So the head gets a temporary home. Its workers get the real home back, and the path of
    # the auth token that the head creates.
    home = tempfile.mkdtemp(prefix="rlkit-ray-")
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    home_keys = [name for name in ("HOME", "USERPROFILE") if name in os.environ] or ["HOME"]
    worker_variables = dict.fromkeys(home_keys, str(Path.home()))
    worker_variables["RAY_AUTH_TOKEN_PATH"] = os.environ.get("RAY_AUTH_TOKEN_PATH") or str(
        Path(home, ".ray", "auth_token")
    )
    head_variables = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "PYTHONUSERBASE": site.getuserbase()}
    # This covers the current process. Ray's child processes read RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER instead.
    private_apis.keep_ray_on_loopback(ray)
    runtime_env: dict[str, object] = {"env_vars": worker_variables}
    if sys.platform != "win32":
        # Ray's own processes block the stopping signals, because if they die the driver hangs and never
        # saves. Workers must unblock the signals, so that an env can stop a program that it has started.
        numbers = [int(number) for number in signals.STOPPING if number != signal.SIGINT]
        runtime_env["worker_process_setup_hook"] = lambda: signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)
    with environment(_QUIET | dict.fromkeys(home_keys, home) | head_variables), signals.blocked():
        ray.init("local", num_cpus=usable_cores(), include_dashboard=False, runtime_env=runtime_env)
    return ray
