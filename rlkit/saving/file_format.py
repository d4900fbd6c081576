"""A checkpoint's files: tensors in safetensors, everything else in JSON. Reading never runs code.

A checkpoint is a folder. A saved policy is a zip archive of the same two files, because a file can be
replaced in one step and a folder cannot.
"""

import hashlib
import json
import shutil
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import safetensors.torch
import torch
from torch import Tensor

from rlkit.buffers import Array, Shard
from rlkit.errors import DamagedCheckpoint, NotEnoughMemoryError, UsageError, describe
from rlkit.system import files

FORMAT_VERSION = 3
TENSORS, META = "state.safetensors", "meta.json"
_MIN_MAPPED_BYTES = 2**20


def new_path(path: files.PathLike) -> Path:
    """Creates the parent folder of `path` and returns the path. Raises if `path` already exists."""
    if (path := Path(path).expanduser()).exists():
        raise UsageError(f"{path} exists already. Choose a new folder.")
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def write(path: Path, meta: Mapping[str, object], state: Mapping[str, object]) -> None:
    """Write a checkpoint folder atomically.

    `meta` is plain data. `state` may also hold tensors, arrays, shards, tuples and dicts with any keys. CPU
    tensors are written without a copy, and shards are written one at a time.
    """
    tensors, shards = _Tensors(), list[Shard]()
    packed = _pack(state, "", tensors, shards)
    with files.new_folder(path) as folder:
        for number, shard in enumerate(shards):
            if shard.path and shard.is_saved:
                files.link(shard.path, folder / _shard_name(number))
            else:
                shard_bytes = safetensors.numpy.save(shard.read())
                shard.sha256 = hashlib.sha256(shard_bytes).hexdigest()
                files.write(folder / _shard_name(number), shard_bytes)
        try:
            safetensors.torch.save_file(tensors.by_name, folder / TENSORS)
        except safetensors.SafetensorError as error:
            raise OSError(f"Cannot write {path / TENSORS}: {error}") from None
        files.sync(folder / TENSORS)
        hashes = [shard.sha256 for shard in shards]
        content = {"format_version": FORMAT_VERSION, **meta, "pieces": hashes, "state": packed}
        files.write(folder / META, json.dumps({"sha256": _digest(content, folder), **content}).encode())
        with suppress(OSError):  # safetensors makes a file that only its owner can read
            shutil.copymode(folder / META, folder / TENSORS)
    for number, shard in enumerate(shards):
        shard.path = path / _shard_name(number)


def read(path: Path, whole: bool = False) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the meta and the state. Shards are verified when they are read, and with `whole` also now.

    Large tensors are memory-mapped, so that a run that only just fits in memory can still resume.
    """
    if path.is_file():
        return _read_archive(path)
    try:
        meta = json.loads((path / META).read_bytes())
        is_newer, expected = meta["format_version"] > FORMAT_VERSION, meta.pop("sha256")
        digest = None if is_newer else _digest(meta, path)
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise DamagedCheckpoint(path, f"{type(error).__name__}: {error}") from None
    if is_newer:
        raise _too_new(path, meta["format_version"])
    if digest != expected:
        raise DamagedCheckpoint(path, "it does not match its SHA-256")
    saved = [(path / _shard_name(number), sha256) for number, sha256 in enumerate(meta["pieces"])]
    shards = [Shard(partial(_read_shard, *each), *each) for each in saved]
    for shard in shards if whole else ():
        shard.read()
    try:
        mapped = safetensors.torch.load_file(path / TENSORS).items()
    except (RuntimeError, MemoryError) as error:
        raise NotEnoughMemoryError(
            f"Cannot map {path / TENSORS}: {error}. That takes twice its size in address space (ulimit -v)."
        ) from None
    # Copy small tensors, because callers often keep them, and a mapped tensor holds the whole file open.
    tensors = {name: each.clone() if each.nbytes < _MIN_MAPPED_BYTES else each for name, each in mapped}
    return meta, _unpack(meta.pop("state"), tensors, shards)


def write_archive(path: Path, meta: Mapping[str, object], state: Mapping[str, object]) -> None:
    """Like `write`, for a state without shards. It replaces any file at `path` atomically."""
    tensors = _Tensors()
    content = {"format_version": FORMAT_VERSION, **meta, "state": _pack(state, "", tensors, [])}
    with files.new_file(path) as temporary, zipfile.ZipFile(temporary, "w") as archive:
        archive.writestr(META, json.dumps(content))
        archive.writestr(TENSORS, safetensors.torch.save(tensors.by_name))


def is_archive(path: Path) -> bool:
    if path.is_file():
        with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
            return archive.namelist() == [META, TENSORS]
    return False


def _read_archive(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """`zipfile` verifies each file's checksum."""
    try:
        with zipfile.ZipFile(path) as archive:
            meta, content = json.loads(archive.read(META)), archive.read(TENSORS)
        is_newer = meta["format_version"] > FORMAT_VERSION
    except (OSError, ValueError, LookupError, TypeError, zipfile.BadZipFile) as error:
        raise DamagedCheckpoint(path, describe(error)) from None
    if is_newer:
        raise _too_new(path, meta["format_version"])
    return meta, _unpack(meta.pop("state"), safetensors.torch.load(content), [])


def _too_new(path: Path, version: int) -> UsageError:
    return UsageError(
        f"{path} has format version {version}, and this rlkit reads up to {FORMAT_VERSION}. Upgrade rlkit."
    )


class _Tensors:
    """A checkpoint's tensors. safetensors refuses two that share memory, so tied weights are stored once."""

    def __init__(self) -> None:
        self.by_name: dict[str, Tensor] = {}
        self._by_storage: dict[int, str] = {}

    def add(self, path: str, value: Tensor | Array) -> str:
        """Adds a tensor or array, and returns the name that it is stored under."""
        if isinstance(value, np.ndarray):
            value = torch.from_numpy(np.require(value, requirements=("C", "W")))
        name = path if path not in self.by_name else f"{path}#{len(self.by_name)}"
        tensor = value.detach().cpu().contiguous()
        first_name = self._by_storage.setdefault(tensor.untyped_storage().data_ptr(), name)
        if first_name != name:
            first = self.by_name[first_name]
            if tensor.is_set_to(first) and tensor.dtype == first.dtype:
                return first_name
            tensor = tensor.clone()
        self.by_name[name] = tensor
        return name


def _shard_name(number: int) -> str:
    return f"piece_{number:05d}.safetensors"


def _read_shard(path: Path, sha256: str) -> dict[str, Array]:
    if not path.is_file() or hashlib.sha256(content := path.read_bytes()).hexdigest() != sha256:
        raise DamagedCheckpoint(path.parent, f"{path.name} is missing or does not match its SHA-256")
    return safetensors.numpy.load(content)


def _digest(content: Mapping[str, object], folder: Path) -> str:
    """Hashes the tensor file and the JSON's values, so that line endings and indentation do not matter."""
    with (folder / TENSORS).open("rb") as file:
        digest = hashlib.file_digest(file, "sha256")
    digest.update(json.dumps(content, sort_keys=True).encode())
    return digest.hexdigest()


def _pack(value: object, path: str, tensors: _Tensors, shards: list[Shard]) -> object:
    """Returns `value` as JSON data. Tensors, arrays and shards are collected and replaced by references."""
    pack = partial(_pack, tensors=tensors, shards=shards)
    if isinstance(value, Shard):
        shards.append(value)
        return {"$piece": len(shards) - 1}
    if isinstance(value, Tensor | np.ndarray):
        return {"$tensor" if isinstance(value, Tensor) else "$array": tensors.add(path, value)}
    if isinstance(value, Mapping):
        items = [(key, pack(part, f"{path}/{key}".lstrip("/"))) for key, part in value.items()]
        is_plain = all(isinstance(key, str) and not key.startswith("$") for key in value)
        return dict(items) if is_plain else {"$items": [[pack(key, path), part] for key, part in items]}
    if isinstance(value, list | tuple):
        parts = [pack(part, f"{path}/{i}") for i, part in enumerate(value)]
        return parts if isinstance(value, list) else {"$tuple": parts}
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    raise UsageError(
        f"A checkpoint holds only numbers, text, arrays and tensors, but {path} is {value!r:.100}"
    )


def _unpack(value: Any, tensors: Mapping[str, Tensor], shards: list[Shard]) -> Any:
    match value:
        case {"$piece": number}:
            return shards[number]
        case {"$tensor": name}:
            return tensors[name]
        case {"$array": name}:
            return tensors[name].numpy()
        case {"$tuple": parts}:
            return tuple(_unpack(parts, tensors, shards))
        case {"$items": items}:
            return dict(_unpack(items, tensors, shards))
        case dict():
            return {key: _unpack(part, tensors, shards) for key, part in value.items()}
        case list():
            return [_unpack(part, tensors, shards) for part in value]
    return value
