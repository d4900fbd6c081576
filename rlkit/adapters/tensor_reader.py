"""Reading what a vector env in torch gives, with no wait for its device."""

import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlkit.adapters import spaces
from rlkit.adapters.conversion import as_numbers
from rlkit.adapters.masks import MaskReader
from rlkit.adapters.spaces import Space
from rlkit.adapters.spec import EnvSpec
from rlkit.adapters.vector_info import FINAL_INFO, FINAL_OBSERVATION
from rlkit.buffers import to_device
from rlkit.buffers.arrays import widened
from rlkit.errors import UsageError

# The second is ManiSkill's.
_FINAL_KEYS = FINAL_OBSERVATION, "final_observation"


class TensorReader:
    """What an agent sees is a list here: the leaves of the observation, and then any flat mask."""

    def __init__(
        self, spec: EnvSpec, n_envs: int, device: torch.device, mask_method: Callable[[], Any] | None
    ) -> None:
        self._n_envs, self._device, self._mask_method = n_envs, device, mask_method
        self._mask_source, self._mask_size = spec.mask_source, spec.mask_size
        self._one_mask: Any = spec.mask_source and MaskReader(spec.action_space, spec.mask_source)
        self._paths, self._part_paths = _paths(spec.observation_space), _paths(spec.action_space)
        arrays = [
            np.zeros(leaf.shape or (), leaf.dtype) for leaf in spaces.leaf_spaces(spec.observation_space)
        ]
        examples = [to_device(array, device) for array in arrays]
        self._forms = [(tuple(each.shape), each.dtype) for each in examples]
        self.info_dtypes: dict[str, torch.dtype] = {}
        """Of the keys that `numbers` has met."""

    def seen(self, observation: Any, info: Any) -> list[Tensor]:
        raw = self._mask_method() if self._mask_method else self._mask_in(observation, info)
        return self._observation(observation) + self._mask(raw)

    def fitted(self, value: Any, name: str, dtype: torch.dtype, shape: tuple[int, ...] = ()) -> Tensor:
        """As [n_envs, *shape] on the device. Dimensions of 1 may come or go."""
        tensor, wanted = self._tensor(value, name), (self._n_envs, *shape)
        if tensor.shape != wanted:
            if [size for size in tensor.shape if size != 1] != [size for size in wanted if size != 1]:
                raise UsageError(f"{name} has shape {tuple(tensor.shape)}, but needs shape {wanted}")
            tensor = tensor.reshape(wanted)
        return tensor.detach().to(self._device, dtype)

    def numbers(self, info: Mapping[Any, Any]) -> dict[str, Tensor]:
        """The keys with a number for each env, as floats that are NaN where an env has none.

        For an env that has just been reset, they are those of the episode that ended.
        """
        found = {}
        for key, value in info.items():
            is_array = isinstance(value, Tensor) or (
                isinstance(value, np.ndarray) and value.dtype.kind in "biuf"
            )
            is_number = is_array and tuple(value.shape) in ((self._n_envs,), (self._n_envs, 1))
            if is_number and isinstance(key, str) and not key.startswith("_"):
                own = self._tensor(value, key)
                if key not in self.info_dtypes:
                    self.info_dtypes[key] = own.dtype
                found[key] = torch.where(
                    self._having(info, key), widened(own.to(self._device).reshape(-1)), math.nan
                )
        if isinstance(final := info.get(FINAL_INFO), Mapping):
            for key, own in self.numbers(final).items():
                is_final = self._having(info, FINAL_INFO) & ~own.isnan()
                found[key] = torch.where(is_final, own, found.get(key, math.nan))
        return found

    def finals(self, info: Mapping[Any, Any]) -> tuple[list[Tensor], Tensor] | None:
        """After a same-step reset: what the agent would have seen last, and which envs give that."""
        if (key := next((key for key in _FINAL_KEYS if info.get(key) is not None), None)) is None:
            return None
        final, having = info[key], self._having(info, key)
        if isinstance(final, list) or (isinstance(final, np.ndarray) and final.dtype == object):
            # One for each env, as gymnasium's own vector envs give them.
            if (some := next((each for each in final if each is not None), None)) is None:
                return None
            having = self.fitted([each is not None for each in final], key, torch.bool)
            final = _stacked([some if each is None else each for each in final])
        raw = None if self._mask_method else self._mask_in(final, info.get(FINAL_INFO) or {})
        return self._observation(final) + self._mask(raw), having

    def _having(self, info: Mapping[Any, Any], key: str) -> Tensor:
        if f"_{key}" in info:
            return self.fitted(info[f"_{key}"], f"info['_{key}']", torch.bool)
        return torch.ones(self._n_envs, dtype=torch.bool, device=self._device)

    def _observation(self, observation: Any) -> list[Tensor]:
        return [
            self.fitted(_at(observation, path, "observation"), _name("observation", path), dtype, shape)
            for path, (shape, dtype) in zip(self._paths, self._forms, strict=True)
        ]

    def _mask_in(self, observation: Any, info: Any) -> Any:
        source = self._mask_source
        return source and (observation if source.place == "observation" else info).get(source.key)

    def _mask(self, raw: Any) -> list[Tensor]:
        """One that is missing has no legal action, which only an episode's last observation may have."""
        if not self._mask_size:
            return []
        if raw is None:
            return [torch.zeros((self._n_envs, self._mask_size), dtype=torch.bool, device=self._device)]
        if isinstance(raw, list) and not isinstance(raw[0], Tensor):  # each env's own, from its method
            nothing = np.zeros(self._mask_size, bool)
            raw = np.array([self._one_mask.read(each, nothing) for each in raw], bool)
        if isinstance(raw, Mapping):
            raw = tuple(_at(raw, path, "the mask") for path in self._part_paths if path[0] in raw)
        parts = [self._tensor(part, "the mask") for part in (raw if isinstance(raw, tuple) else [raw])]
        parts = [part.reshape(len(part), -1) for part in parts]
        flat = parts[0] if len(parts) == 1 else torch.cat(parts, 1)
        return [self.fitted(flat, "the mask", torch.bool, (self._mask_size,))]

    def _tensor(self, value: Any, name: str) -> Tensor:
        if isinstance(value, Tensor):
            return value
        return to_device(np.array(as_numbers(value, name)), self._device)


def _paths(space: Space) -> list[tuple[Any, ...]]:
    """The keys that lead to each leaf."""
    if (parts := spaces.children(space)) is None:
        return [()]
    return list(itertools.chain(*([(key, *path) for path in _paths(part)] for key, part in parts)))


def _at(nest: Any, path: tuple[Any, ...], name: str) -> Any:
    for key in path:
        if not (
            key in nest if isinstance(nest, Mapping) else isinstance(nest, tuple | list) and key < len(nest)
        ):
            raise UsageError(f"{_name(name, path)} is missing")
        nest = nest[key]
    return nest


def _name(whole: str, path: tuple[Any, ...]) -> str:
    return whole + "".join([f"[{key!r}]" for key in path])


def _stacked(each_envs: list[Any]) -> Any:
    if isinstance(first := each_envs[0], Mapping):
        return {key: _stacked([each[key] for each in each_envs]) for key in first}
    if isinstance(first, tuple):
        return tuple(_stacked(list(part)) for part in zip(*each_envs, strict=True))
    return torch.stack([torch.as_tensor(each) for each in each_envs])
