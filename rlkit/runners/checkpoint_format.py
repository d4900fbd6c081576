"""A checkpoint's two files: tensors in safetensors, all else in JSON. Reading runs none of their content."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from rlkit.errors import UsageError
from rlkit.system import files

FORMAT_VERSION = 1
TENSORS, META = "state.safetensors", "meta.json"


class DamagedCheckpoint(UsageError):
    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(f"The checkpoint {path} is damaged ({reason})")


def write(path: Path, meta: Mapping[str, Any], state: Mapping[str, Any]) -> None:
    """`meta` is plain data. `state` may also hold tensors, arrays, tuples and dicts with any keys."""
    tensors: dict[str, Tensor] = {}
    content = {"format_version": FORMAT_VERSION, **meta, "state": _pack(state, "", tensors)}
    tensor_bytes = safetensors.torch.save(tensors)
    text = json.dumps({"sha256": _digest(content, tensor_bytes), **content})
    files.create_folder(path, {TENSORS: tensor_bytes, META: text.encode()})


def read(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """The meta and the state."""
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
    return meta, _unpack(meta.pop("state"), safetensors.torch.load(tensor_bytes))


def _digest(content: Mapping[str, Any], tensor_bytes: bytes) -> str:
    """Over the JSON's values, not its bytes, so that line ends and indentation do not matter."""
    digest = hashlib.sha256(tensor_bytes)
    digest.update(json.dumps(content, sort_keys=True).encode())
    return digest.hexdigest()


def _pack(value: Any, path: str, tensors: dict[str, Tensor]) -> Any:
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
        items = [(key, _pack(part, f"{path}/{key}".lstrip("/"), tensors)) for key, part in value.items()]
        is_plain = all(isinstance(key, str) and not key.startswith("$") for key in value)
        return (
            dict(items)
            if is_plain
            else {"$items": [[_pack(key, path, tensors), part] for key, part in items]}
        )
    if isinstance(value, list | tuple):
        parts = [_pack(part, f"{path}/{i}", tensors) for i, part in enumerate(value)]
        return parts if isinstance(value, list) else {"$tuple": parts}
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    raise UsageError(
        f"A checkpoint holds only numbers, text, arrays and tensors, but {path} is {value!r:.100}"
    )


def _unpack(value: Any, tensors: Mapping[str, Tensor]) -> Any:
    match value:
        case {"$tensor": name}:
            return tensors[name]
        case {"$array": name}:
            return tensors[name].numpy()
        case {"$tuple": parts}:
            return tuple(_unpack(parts, tensors))
        case {"$items": items}:
            return dict(_unpack(items, tensors))
        case dict():
            return {key: _unpack(part, tensors) for key, part in value.items()}
        case list():
            return [_unpack(part, tensors) for part in value]
    return value
