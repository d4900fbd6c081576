"""Claims a folder for a sweep, and protects other sweeps' and users' files from being overwritten."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from rlkit.checkpoints import store
from rlkit.errors import UsageError
from rlkit.experiments import sweep_plan
from rlkit.experiments.plots import CURVES, is_our_plot
from rlkit.experiments.search import STUDY, TRIAL_NAME
from rlkit.experiments.sweep_plan import SweepPlan, folder_name
from rlkit.experiments.sweep_runs import OUTPUT, RESULT
from rlkit.runners.run_paths import check_unused
from rlkit.system import files

TABLE = "results.csv"
COLUMNS = "variant", "return_mean", "least", "most", "runs", "unfinished", "folder"
_CLAIM, _LOCK = "sweep.json", ".lock"


@contextmanager
def claimed(out: Path, plan: SweepPlan) -> Iterator[None]:
    """Lock `out` against other sweeps, and record this plan in it."""
    if not (recorded := _read_claim(out)):
        check_unused(out)
    check_nothing_is_in_the_way(out, plan)
    if recorded.get("search") != _settings(plan)["search"]:  # otherwise the study has already fixed the types
        for key, space in plan.ranges.items():
            sweep_plan.require_type(key, space)
    out.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(out / _LOCK).acquire(timeout=0)
    except filelock.Timeout:
        raise UsageError(f"Another sweep is running in {out}.") from None
    with lock:
        _write_claim(out, plan)
        yield


def check_nothing_is_in_the_way(out: Path, plan: SweepPlan) -> None:
    """Raise UsageError if the sweep would overwrite a file or folder that no sweep created."""
    recorded = _read_claim(out)
    names = [TRIAL_NAME] if plan.search else [re.escape(folder_name(variant)) for variant in plan.variants()]
    run_name = re.compile(f"({'|'.join(names)})-seed({'|'.join(map(str, plan.seeds))})")

    def is_foreign(path: Path) -> bool:
        if path.name == _LOCK:  # some versions of filelock truncate this file
            return not recorded and path.stat().st_size > 0
        if path.name in (STUDY, f"{STUDY}-journal"):
            return bool(plan.search) and not recorded.get("search")
        if path.name in (_CLAIM, TABLE, CURVES) or run_name.fullmatch(path.name):
            return not (recorded and _is_sweep_output(path))
        return False

    if foreign := sorted(path.name for path in out.glob("*") if is_foreign(path)):
        raise UsageError(
            f"The sweep would write over {', '.join(foreign)} in {out}, which no sweep made. "
            f"Move {'them' if len(foreign) > 1 else 'it'} away, or choose another --out."
        )


def _is_sweep_output(path: Path) -> bool:
    if path.name == CURVES:
        return is_our_plot(path)
    if path.name == TABLE:
        return path.is_file() and path.read_bytes().splitlines()[:1] == [",".join(COLUMNS).encode()]
    if path.is_dir():  # the first file that a run writes is OUTPUT
        return not (contents := os.listdir(path)) or OUTPUT in contents or RESULT in contents
    return path.name == _CLAIM


def _settings(plan: SweepPlan) -> dict[str, object]:
    # The study stores each range's type, so adding `integer` later does not make it a different sweep.
    untyped = {key: {k: v for k, v in space.items() if k != "integer"} for key, space in plan.ranges.items()}
    settings = {**plan.base, "episodes": plan.episodes, "search": plan.search | untyped}
    settings |= {"seeds": plan.seeds} if plan.search else {}
    return dict(json.loads(json.dumps(settings, default=str)))


def _read_claim(out: Path) -> dict[str, object]:
    """Returns the settings of the sweep in `out`, or an empty dict if there is none."""
    with suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError):
        match json.loads((out / _CLAIM).read_bytes()):
            case {"episodes": int(), "search": dict()} as settings:
                return dict(settings)
    return {}


def _write_claim(out: Path, plan: SweepPlan) -> None:
    """Record the plan. Once runs have trained, only the grid, a grid's seeds and `trials` may change."""
    current, recorded = _settings(plan), _read_claim(out)
    if not (changed := [key for key in current | recorded if current.get(key) != recorded.get(key)]):
        return
    if recorded and any(map(store.listed, out.glob(f"*/{store.FOLDER}"))):
        raise UsageError(
            f"{out} holds a sweep with other settings ({', '.join(changed)}). Choose another --out."
        )
    if recorded.get("search"):  # the old search trained nothing, for example because of a mistyped env
        (out / STUDY).unlink(missing_ok=True)
    files.replace_file(out / _CLAIM, json.dumps(current).encode())
