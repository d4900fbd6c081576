"""A comparison's files: the manifest of its episodes, its results and its table."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rlkit import checks
from rlkit.errors import UsageError
from rlkit.evaluation import Case
from rlkit.runners import log_file
from rlkit.system import files

RESULTS, AGGREGATE, MANIFEST = "results.json", "aggregate.csv", "manifest.json"
_STEP_FILE_PREFIX = b'{"seed": '


def read_manifest(path: Path) -> list[Case]:
    """Reads a JSON list in which each entry is a seed or {"seed": ..., "options": {...}}."""
    try:
        entries = json.loads(path.read_bytes())
    except OSError as error:
        raise UsageError(f"Cannot read the manifest {path}: {error.strerror}") from None
    except ValueError as error:
        raise UsageError(f"The manifest {path} is not JSON: {error}") from None
    if not isinstance(entries, list) or not entries:
        raise UsageError(
            f'The manifest {path} must be a list of episodes, such as [{{"seed": 1}}, {{"seed": 2}}].'
        )
    cases = []
    for number, entry in enumerate(entries, 1):
        try:
            entry = entry if isinstance(entry, dict) else {"seed": entry}
            checks.known("key", entry, Case._fields)
            if not isinstance(options := entry.get("options"), dict | None):
                raise UsageError(f"options must be an object, not {options!r}")
            cases.append(Case(checks.seed("seed", entry.get("seed")), options))
        except UsageError as error:
            raise UsageError(f"In episode {number} of {path}: {error}") from None
    return cases


def prepare_folder(folder: Path, manifest: Path | None) -> None:
    """Checks that a comparison would overwrite nothing in `folder`, which may hold the input `manifest`."""
    for path in (folder / RESULTS, folder / AGGREGATE, folder / MANIFEST):
        if path.exists() and not (path.name == MANIFEST and manifest and path.samefile(manifest)):
            raise UsageError(
                f"{folder} already holds a comparison (it has {path.name}). Choose another folder."
            )
    for path in folder.glob("steps-[1-9]*-*.jsonl"):
        # Step files from an interrupted comparison may be overwritten.
        with path.open("rb") as file:
            start = file.read(len(_STEP_FILE_PREFIX))
        if not _STEP_FILE_PREFIX.startswith(start):
            raise UsageError(f"A comparison could write over {path}, which none made. Choose another folder.")
    files.output_path(folder / RESULTS, ".json")


def write_comparison(folder: Path, comparison: Mapping[str, object], cases: Sequence[Case]) -> None:
    manifest = ",\n".join(json.dumps(case._asdict()) for case in cases)
    if not (folder / MANIFEST).exists():
        files.replace_file(folder / MANIFEST, f"[\n{manifest}\n]\n".encode())
    lines = [
        [log_file.as_csv_text(cell) if isinstance(cell, str) else cell for cell in line]
        for line in aggregate(comparison)
    ]
    files.replace_file(folder / AGGREGATE, log_file.csv_bytes(lines))
    files.replace_file(folder / RESULTS, json.dumps(comparison, indent=1).encode() + b"\n")


def aggregate(comparison: Mapping[str, Any]) -> list[list[object]]:
    """Returns a comparison's table: a header, and one line per policy."""
    policies = comparison["policies"]
    columns = [key for key in next(iter(policies.values())) if key != "returns"]
    return [
        ["policy", *columns],
        *([name, *(stats[key] for key in columns)] for name, stats in policies.items()),
    ]


def json_line(value: object) -> str:
    """Encodes any value as strict JSON: arrays become lists, NaN and infinity null, other objects a repr."""
    return json.dumps(_jsonable(value)) + "\n"


def _jsonable(value: object) -> object:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _jsonable(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [_jsonable(part) for part in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, str | int) else repr(value)
