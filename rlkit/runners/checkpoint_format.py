"""A checkpoint's files: tensors in safetensors, all else in JSON. Reading runs none of their content."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import safetensors.torch
import torch
from torch import Tensor

from rlkit.buffers import Piece
from rlkit.errors import DamagedCheckpoint, UsageError
from rlkit.system import files

FORMAT_VERSION = 1
TENSORS, META = "state.safetensors", "meta.json"


def new_path(path: files.PathLike) -> Path:
    """`path` with its parent made, unless something is there already."""
    if (path := Path(path).expanduser()).exists():
        raise UsageError(f"{path} exists already. Choose a new folder.")
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def write(path: Path, meta: Mapping[str, Any], state: Mapping[str, Any]) -> None:
    """`meta` is plain data. `state` may also hold tensors, arrays, pieces, tuples and dicts with any keys."""
    tensors: dict[str, Tensor] = {}
    pieces: list[Piece] = []
    packed = _pack(state, "", tensors, pieces)

    def contents() -> Iterator[tuple[str, bytes | Path]]:
        # One piece at a time, so that saving needs little memory.
        for number, piece in enumerate(pieces):
            if piece.path and piece.is_saved:
                yield _piece_name(number), piece.path
            else:
                piece_bytes = safetensors.numpy.save(piece.read())
                piece.sha256 = hashlib.sha256(piece_bytes).hexdigest()
                yield _piece_name(number), piece_bytes
        hashes = [piece.sha256 for piece in pieces]
        content = {"format_version": FORMAT_VERSION, **meta, "pieces": hashes, "state": packed}
        yield TENSORS, (tensor_bytes := safetensors.torch.save(tensors))
        yield META, json.dumps({"sha256": _digest(content, tensor_bytes), **content}).encode()

    files.create_folder(path, contents())
    for number, piece in enumerate(pieces):
        piece.path = path / _piece_name(number)


def read(path: Path, whole: bool = False) -> tuple[dict[str, Any], dict[str, Any]]:
    """The meta and the state. Pieces are checked as they are read, and with `whole` now as well."""
    try:
        meta, tensor_bytes = json.loads((path / META).read_bytes()), (path / TENSORS).read_bytes()
        is_newer, stated = meta["format_version"] > FORMAT_VERSION, meta.pop("sha256")
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise DamagedCheckpoint(path, f"{type(error).__name__}: {error}") from None
    if is_newer:
        raise UsageError(
            f"{path} has format version {meta['format_version']}, and this rlkit reads up to "
            f"{FORMAT_VERSION}. Upgrade rlkit."
        )
    if _digest(meta, tensor_bytes) != stated:
        raise DamagedCheckpoint(path, "it does not match its SHA-256")
    saved = [(path / _piece_name(number), sha256) for number, sha256 in enumerate(meta["pieces"])]
    pieces = [Piece(partial(_read_piece, *each), *each) for each in saved]
    for piece in pieces if whole else ():
        piece.read()
    return meta, _unpack(meta.pop("state"), safetensors.torch.load(tensor_bytes), pieces)


def _piece_name(number: int) -> str:
    return f"piece_{number:05d}.safetensors"


def _read_piece(path: Path, sha256: str) -> dict[str, Any]:
    if not path.is_file() or hashlib.sha256(content := path.read_bytes()).hexdigest() != sha256:
        raise DamagedCheckpoint(path.parent, f"{path.name} is missing or does not match its SHA-256")
    return safetensors.numpy.load(content)


def _digest(content: Mapping[str, Any], tensor_bytes: bytes) -> str:
    """Over the JSON's values, not its bytes, so that line ends and indentation do not matter."""
    digest = hashlib.sha256(tensor_bytes)
    digest.update(json.dumps(content, sort_keys=True).encode())
    return digest.hexdigest()


def _pack(value: Any, path: str, tensors: dict[str, Tensor], pieces: list[Piece]) -> Any:
    pack = partial(_pack, tensors=tensors, pieces=pieces)
    if isinstance(value, Piece):
        pieces.append(value)
        return {"$piece": len(pieces) - 1}
    if isinstance(value, Tensor | np.ndarray):
        name = path if path not in tensors else f"{path}#{len(tensors)}"
        # A copy, because safetensors refuses tied weights.
        tensor = (
            value.detach().to("cpu", copy=True)
            if isinstance(value, Tensor)
            else torch.from_numpy(value.copy())
        )
        tensors[name] = tensor.contiguous()
        return {"$tensor" if isinstance(value, Tensor) else "$array": name}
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


def _unpack(value: Any, tensors: Mapping[str, Tensor], pieces: list[Piece]) -> Any:
    match value:
        case {"$piece": number}:
            return pieces[number]
        case {"$tensor": name}:
            return tensors[name]
        case {"$array": name}:
            return tensors[name].numpy()
        case {"$tuple": parts}:
            return tuple(_unpack(parts, tensors, pieces))
        case {"$items": items}:
            return dict(_unpack(items, tensors, pieces))
        case dict():
            return {key: _unpack(part, tensors, pieces) for key, part in value.items()}
        case list():
            return [_unpack(part, tensors, pieces) for part in value]
    return value
