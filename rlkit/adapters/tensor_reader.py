"""Reading the outputs of a torch vector env without waiting for its device."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlkit.adapters import spaces
from rlkit.adapters.conversion import as_numbers
from rlkit.adapters.masks import MaskReader
from rlkit.adapters.spaces import Info, Path, leaves_by_path
from rlkit.adapters.spec import EnvSpec
from rlkit.adapters.vector_info import FINAL_INFO, FINAL_OBSERVATION
from rlkit.buffers import to_device
from rlkit.buffers.arrays import widened
from rlkit.errors import UsageError

# ManiSkill uses the second key.
_FINAL_KEYS = FINAL_OBSERVATION, "final_observation"


class TensorReader:
    """Converts an env's raw outputs to tensors [n_envs, ...] on the device."""

    def __init__(
        self, spec: EnvSpec, n_envs: int, device: torch.device, mask_method: Callable[[], object] | None
    ) -> None:
        self._n_envs, self._device, self._mask_method = n_envs, device, mask_method
        self._mask_source, self._mask_size = spec.mask_source, spec.mask_size
        self._mask_reader: Any = spec.mask_source and MaskReader(spec.action_space, spec.mask_source)
        self._paths, self._part_paths = (
            list(dict(leaves_by_path(space))) for space in (spec.observation_space, spec.action_space)
        )
        arrays = [
            np.zeros(leaf.shape or (), leaf.dtype) for leaf in spaces.leaf_spaces(spec.observation_space)
        ]
        examples = [to_device(array, device) for array in arrays]
        self._forms = [(tuple(each.shape), each.dtype) for each in examples]
        self.info_dtypes: dict[str, torch.dtype] = {}
        """The original dtype of each info key that `numbers` has read."""

    def policy_inputs(self, observation: object, info: Info) -> list[Tensor]:
        """Returns the leaves of the observation, followed by the flat mask if the env has masks."""
        raw = self._mask_method() if self._mask_method else self._mask_in(observation, info)
        return self._observation(observation) + self._mask(raw)

    def fitted(self, value: object, name: str, dtype: torch.dtype, shape: tuple[int, ...] = ()) -> Tensor:
        """Returns `value` as [n_envs, *shape] on the device. Axes of size 1 may be added or dropped."""
        tensor, wanted = self._tensor(value, name), (self._n_envs, *shape)
        if tensor.shape != wanted:
            if [size for size in tensor.shape if size != 1] != [size for size in wanted if size != 1]:
                raise UsageError(f"{name} has shape {tuple(tensor.shape)}, but needs shape {wanted}")
            tensor = tensor.reshape(wanted)
        return tensor.detach().to(self._device, dtype)

    def numbers(self, info: Mapping[Any, Any]) -> dict[str, Tensor]:
        """Returns the info entries that hold one number per env, as floats with NaN where an env has none.

        For an env that has just been reset, the values come from the episode that ended.
        """
        numbers = {}
        for key, value in info.items():
            is_array = isinstance(value, Tensor) or (
                isinstance(value, np.ndarray) and value.dtype.kind in "biuf"
            )
            is_number = is_array and tuple(value.shape) in ((self._n_envs,), (self._n_envs, 1))
            if is_number and isinstance(key, str) and not key.startswith("_"):
                tensor = self._tensor(value, key)
                if key not in self.info_dtypes:
                    self.info_dtypes[key] = tensor.dtype
                numbers[key] = torch.where(
                    self._has_key(info, key), widened(tensor.to(self._device).reshape(-1)), math.nan
                )
        if isinstance(final := info.get(FINAL_INFO), Mapping):
            for key, tensor in self.numbers(final).items():
                is_final = self._has_key(info, FINAL_INFO) & ~tensor.isnan()
                numbers[key] = torch.where(is_final, tensor, numbers.get(key, math.nan))
        return numbers

    def step_info(self, info: Info, key: str, shape: tuple[int, ...]) -> Tensor | None:
        """Returns [n_envs, *shape] as `numbers` would, or None if no env has the key."""

        def where(holder: Info, flag: str, chosen: Tensor, other: Tensor | None) -> Tensor:
            condition = self._has_key(holder, flag).reshape(-1, *[1] * len(shape))
            return torch.where(condition, chosen, math.nan if other is None else other)

        def read(holder: object) -> Tensor | None:
            if not isinstance(holder, Mapping) or holder.get(key) is None:
                return None
            dtype = torch.float32 if self._device.type == "mps" else torch.float64
            return where(holder, key, self.fitted(holder[key], f"info[{key!r}]", dtype, shape), None)

        entries, final = read(info), read(info.get(FINAL_INFO))
        return entries if final is None else where(info, FINAL_INFO, final, entries)

    def current_mask(self) -> Tensor:
        """For an env with a mask method."""
        assert self._mask_method
        return self._mask(self._mask_method())[0]

    def finals(self, info: Info) -> tuple[list[Tensor], Tensor] | None:
        """Returns the policy's inputs for a same-step reset's final observations, and which envs have one."""
        if (key := next((key for key in _FINAL_KEYS if info.get(key) is not None), None)) is None:
            return None
        final, has_final = info[key], self._has_key(info, key)
        if isinstance(final, list) or (isinstance(final, np.ndarray) and final.dtype == object):
            # gymnasium's vector envs return one entry per env, which is None if the episode did not end.
            if (filler := next((each for each in final if each is not None), None)) is None:
                return None
            has_final = self.fitted([each is not None for each in final], key, torch.bool)
            final = _stacked([filler if each is None else each for each in final])
        raw = None if self._mask_method else self._mask_in(final, info.get(FINAL_INFO) or {})
        return self._observation(final) + self._mask(raw), has_final

    def _has_key(self, info: Info, key: str) -> Tensor:
        if f"_{key}" in info:
            return self.fitted(info[f"_{key}"], f"info['_{key}']", torch.bool)
        return torch.ones(self._n_envs, dtype=torch.bool, device=self._device)

    def _observation(self, observation: object) -> list[Tensor]:
        return [
            self.fitted(_at(observation, path, "observation"), _name("observation", path), dtype, shape)
            for path, (shape, dtype) in zip(self._paths, self._forms, strict=True)
        ]

    def _mask_in(self, observation: Any, info: Any) -> object:
        source = self._mask_source
        return source and (observation if source.place == "observation" else info).get(source.key)

    def _mask(self, raw: object) -> list[Tensor]:
        """Returns a list with the flat mask, or an empty list if the env has no masks.

        A missing mask becomes all false, which is allowed only for an episode's last observation.
        """
        if not self._mask_size:
            return []
        if raw is None:
            return [torch.zeros((self._n_envs, self._mask_size), dtype=torch.bool, device=self._device)]
        if isinstance(raw, list) and not isinstance(raw[0], Tensor):  # one mask per env, from its method
            all_illegal = np.zeros(self._mask_size, bool)
            raw = np.array([self._mask_reader.read(each, all_illegal) for each in raw], bool)
        if isinstance(raw, Mapping):
            raw = tuple(_at(raw, path, "the mask") for path in self._part_paths if path[0] in raw)
        parts = [self._tensor(part, "the mask") for part in (raw if isinstance(raw, tuple) else [raw])]
        parts = [part.reshape(len(part), -1) for part in parts]
        flat = parts[0] if len(parts) == 1 else torch.cat(parts, 1)
        return [self.fitted(flat, "the mask", torch.bool, (self._mask_size,))]

    def _tensor(self, value: object, name: str) -> Tensor:
        if isinstance(value, Tensor):
            return value
        return to_device(np.array(as_numbers(value, name)), self._device)


def _at(nest: Any, path: Path, name: str) -> object:
    for key in path:
        if not (
            key in nest if isinstance(nest, Mapping) else isinstance(nest, tuple | list) and key < len(nest)
        ):
            raise UsageError(f"{_name(name, path)} is missing")
        nest = nest[key]
    return nest


def _name(whole: str, path: Path) -> str:
    return whole + "".join([f"[{key!r}]" for key in path])


def _stacked(observations: list[Any]) -> object:
    if isinstance(first := observations[0], Mapping):
        return {key: _stacked([each[key] for each in observations]) for key in first}
    if isinstance(first, tuple):
        return tuple(_stacked(list(part)) for part in zip(*observations, strict=True))
    return torch.stack([torch.as_tensor(each) for each in observations])
