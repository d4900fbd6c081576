"""A sweep's folder: which sweep it belongs to, and which of its files are a user's own."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock

from rlkit.checkpoints import store
from rlkit.errors import UsageError
from rlkit.experiments import sweep_plan
from rlkit.experiments.plots import CURVES, is_our_plot
from rlkit.experiments.search import STUDY, TRIAL_NAME
from rlkit.experiments.sweep_plan import SweepPlan, folder_name
from rlkit.experiments.sweep_runs import OUTPUT, RESULT
from rlkit.runners.run_folder import check_unused
from rlkit.system import files

TABLE = "results.csv"
COLUMNS = "variant", "return_mean", "least", "most", "runs", "unfinished", "folder"
_CLAIM, _LOCK = "sweep.json", ".lock"


@contextmanager
def claimed(out: Path, plan: SweepPlan) -> Iterator[None]:
    """Hold `out` for this plan, against other sweeps."""
    if not (theirs := _recorded(out)):
        check_unused(out)
    check_nothing_is_in_the_way(out, plan)
    if theirs.get("search") != _settings(plan)["search"]:  # or else its study has settled the types
        for key, space in plan.ranges.items():
            sweep_plan.require_type(key, space)
    out.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(out / _LOCK).acquire(timeout=0)
    except filelock.Timeout:
        raise UsageError(f"Another sweep is running in {out}.") from None
    with lock:
        _record(out, plan)
        yield


def check_nothing_is_in_the_way(out: Path, plan: SweepPlan) -> None:
    """Refuse if anything that no sweep made has a name that this one writes to."""
    theirs = _recorded(out)
    names = [TRIAL_NAME] if plan.search else [re.escape(folder_name(each)) for each in plan.variants()]
    run_name = re.compile(f"({'|'.join(names)})-seed({'|'.join(map(str, plan.seeds))})")

    def is_foreign(path: Path) -> bool:
        if path.name == _LOCK:  # which some versions of filelock empty
            return not theirs and path.stat().st_size > 0
        if path.name in (STUDY, f"{STUDY}-journal"):
            return bool(plan.search) and not theirs.get("search")
        if path.name in (_CLAIM, TABLE, CURVES) or run_name.fullmatch(path.name):
            return not (theirs and _looks_like_a_sweeps(path))
        return False

    if foreign := sorted(path.name for path in out.glob("*") if is_foreign(path)):
        raise UsageError(
            f"The sweep would write over {', '.join(foreign)} in {out}, which no sweep made. "
            f"Move {'them' if len(foreign) > 1 else 'it'} away, or choose another --out."
        )


def _looks_like_a_sweeps(path: Path) -> bool:
    if path.name == CURVES:
        return is_our_plot(path)
    if path.name == TABLE:
        return path.is_file() and path.read_bytes().splitlines()[:1] == [",".join(COLUMNS).encode()]
    if path.is_dir():  # a run's output is its first file
        return not (held := os.listdir(path)) or OUTPUT in held or RESULT in held
    return path.name == _CLAIM


def _settings(plan: SweepPlan) -> dict[str, Any]:
    # The study keeps each range's type, so saying it later makes no other sweep.
    untyped = {key: {k: v for k, v in space.items() if k != "integer"} for key, space in plan.ranges.items()}
    settings = {**plan.base, "episodes": plan.episodes, "search": plan.search | untyped}
    settings |= {"seeds": plan.seeds} if plan.search else {}
    return dict(json.loads(json.dumps(settings, default=str)))


def _recorded(out: Path) -> dict[str, Any]:
    """The settings of the sweep that `out` holds. Empty if there is none."""
    with suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError):
        match json.loads((out / _CLAIM).read_bytes()):
            case {"episodes": int(), "search": dict()} as settings:
                return dict(settings)
    return {}


def _record(out: Path, plan: SweepPlan) -> None:
    """A grid may gain seeds and values, and a search trials. Anything else would mix two experiments."""
    ours, theirs = _settings(plan), _recorded(out)
    if not (changed := [key for key in ours | theirs if ours.get(key) != theirs.get(key)]):
        return
    if theirs and any(map(store.listed, out.glob(f"*/{store.FOLDER}"))):
        raise UsageError(
            f"{out} holds a sweep with other settings ({', '.join(changed)}). Choose another --out."
        )
    if theirs.get("search"):  # of which nothing was trained, as after a mistyped env
        (out / STUDY).unlink(missing_ok=True)
    files.replace_file(out / _CLAIM, json.dumps(ours).encode())
