"""Independent random streams, all derived from one seed."""

import random
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Any

import numpy as np
import torch

from rlkit import checks


class Stream(IntEnum):
    """The purpose of a random stream. Never change the values, because seeded results depend on them."""

    ENV = 0
    SPACES = 1
    ACTIONS = 2
    GLOBALS = 3
    WEIGHTS = 4
    MINIBATCHES = 5
    RESTARTS = 6
    EVALUATION = 7
    RANKS = 8
    OPPONENTS = 9


def resolve_seed(seed: int | None) -> int:
    """Returns the seed to use and record: `seed`, or a random seed if it is None."""
    return secrets.randbits(31) if seed is None else checks.seed("seed", seed)


def derive_seeds(seed: int, stream: Stream, column: int = 0, count: int = 1) -> list[int]:
    """Returns seeds for other libraries. They have 31 bits, because C simulators often take a signed int."""
    words = np.random.SeedSequence(seed, spawn_key=(stream, column)).generate_state(count)
    return [int(word) >> 1 for word in words]


def env_seed(seed: int, column: int = 0) -> int:
    """Returns the seed for the first reset of the env in `column`."""
    return derive_seeds(seed, Stream.ENV, column)[0]


def next_seed(seed: int, salt: int = 0) -> int:
    """Returns a new seed for envs that must restart without repeating the episodes from `seed`."""
    return derive_seeds(seed, Stream.RESTARTS, salt)[0]


def for_rank(seed: int, rank: int) -> int:
    return derive_seeds(seed, Stream.RANKS, rank)[0] if rank else seed


def generator(seed: int, stream: Stream, column: int = 0) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(stream, column)))


class TensorGenerator:
    """The methods of numpy's `Generator` that rlkit uses, returning float32 tensors on a device."""

    def __init__(self, seeded_by: np.random.Generator, device: torch.device) -> None:
        self.on_host, self.device = seeded_by, device
        self._generator = torch.Generator(device).manual_seed(int(seeded_by.integers(2**63)))

    def random(self, size: tuple[int, ...]) -> torch.Tensor:
        return torch.rand(size, dtype=torch.float32, generator=self._generator, device=self.device)

    def standard_normal(self, size: tuple[int, ...], dtype: object = None) -> torch.Tensor:
        return torch.randn(size, dtype=torch.float32, generator=self._generator, device=self.device)

    def standard_exponential(self, size: tuple[int, ...], dtype: object = None) -> torch.Tensor:
        return self.random(size).neg_().log1p_().neg_()

    def permutation(self, items: torch.Tensor) -> torch.Tensor:
        return items[torch.randperm(len(items), generator=self._generator, device=self.device)]


class GlobalStreams:
    """A private, seeded state for the global generators of `random`, numpy and torch (CPU and `device`).

    Envs and models often use the global generators. Inside `active()` those generators use this state, so
    runs are reproducible and the caller's random state is unchanged.
    """

    def __init__(
        self, seed: int, stream: Stream = Stream.GLOBALS, column: int = 0, device: torch.device | None = None
    ) -> None:
        python_seed, numpy_seed, torch_seed = derive_seeds(seed, stream, column, count=3)
        self._gpu = device if device and device.type != "cpu" else None
        self._gpu_state = self._gpu and torch.Generator(self._gpu).manual_seed(torch_seed).get_state()
        self._inactive_state: tuple[Any, Any, torch.Tensor] = (
            random.Random(python_seed).getstate(),
            np.random.RandomState(numpy_seed).get_state(legacy=False),
            torch.Generator().manual_seed(torch_seed).get_state(),
        )

    @contextmanager
    def active(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def state_dict(self) -> dict[str, object]:
        (version, words, gaussian), numpy_state, torch_state = self._inactive_state
        return {
            "python": [version, np.array(words), gaussian],
            "numpy": numpy_state,
            "torch": torch_state.numpy(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        version, words, gaussian = state["python"]
        self._inactive_state = (
            (version, tuple(words.tolist()), gaussian),
            state["numpy"],
            torch.tensor(state["torch"]),
        )

    def _swap(self) -> None:
        python_state, numpy_state, torch_state = self._inactive_state
        self._inactive_state = (random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state())
        random.setstate(python_state)
        # numpy reads the key word by word, which is three times faster from a list than from an array.
        inner = numpy_state["state"]
        listed = inner | {"key": inner["key"].tolist()} if "pos" in inner else inner
        np.random.set_state(numpy_state | {"state": listed})
        torch.set_rng_state(torch_state)
        if self._gpu:
            module = torch.get_device_module(self._gpu)
            self._gpu_state, gpu_state = module.get_rng_state(self._gpu), self._gpu_state
            module.set_rng_state(gpu_state, self._gpu)
