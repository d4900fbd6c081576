"""Starting a local Ray that keeps to this machine, or joining a cluster."""

import atexit
import importlib
import os
import shutil
import signal
import site
import sys
import tempfile
from pathlib import Path
from typing import Any

from rlkit import checks, private_apis
from rlkit.errors import UsageError
from rlkit.system import signals
from rlkit.system.processes import environment
from rlkit.system.resources import usable_cores

_QUIET = {"RAY_USAGE_STATS_ENABLED": "0"}


def cluster_address(given: str | None) -> str | None:
    address = given or os.environ.get("RAY_ADDRESS")
    return None if address == "local" else address


def start_ray(address: str | None = None) -> Any:
    """Gives the `ray` module, connected. If your program has called `ray.init` already, that stands.

    With an `address`, or RAY_ADDRESS, it joins that cluster and ships rlkit to it. Without, it starts a Ray
    on loopback, with no dashboard, no usage reports and no requests to cloud metadata addresses.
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
    # A head asks three clouds' metadata services where it is, even with reports off, unless its home has this
    # file. So it gets a home of its own, and its workers get the real one back, with the path of the token
    # that the head has made.
    home = tempfile.mkdtemp(prefix="rlkit-ray-")
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    homes = [name for name in ("HOME", "USERPROFILE") if name in os.environ] or ["HOME"]
    real = dict.fromkeys(homes, str(Path.home()))
    real["RAY_AUTH_TOKEN_PATH"] = os.environ.get("RAY_AUTH_TOKEN_PATH") or str(
        Path(home, ".ray", "auth_token")
    )
    own = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "PYTHONUSERBASE": site.getuserbase()}
    private_apis.keep_ray_on_loopback(ray)  # in this process. Its children read that first variable
    runtime_env: dict[str, Any] = {"env_vars": real}
    if sys.platform != "win32":
        # Ray's own processes block the stopping signals, since without them a driver hangs and never saves.
        # Its workers must not, or no env could end a program that it has started.
        numbers = [int(number) for number in signals.STOPPING if number != signal.SIGINT]
        runtime_env["worker_process_setup_hook"] = lambda: signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)
    with environment(_QUIET | dict.fromkeys(homes, home) | own), signals.blocked():
        ray.init("local", num_cpus=usable_cores(), include_dashboard=False, runtime_env=runtime_env)
    return ray
