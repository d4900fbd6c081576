"""What runs in one of a `RaySampler`'s actors."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from rlkit.adapters import EnvSpec
from rlkit.adapters.pulse import Pulse
from rlkit.buffers import Array, Tree, allocate
from rlkit.samplers.chooser import Chooser
from rlkit.samplers.collector import Collector, Report
from rlkit.samplers.shared_agent import tensors_of, unpickled_agent
from rlkit.samplers.worker import Failure


class RayWorker:
    """`call` runs on one of the actor's two threads, and `poll` answers on the other meanwhile."""

    def __init__(self) -> None:
        self._pulse, self._stop_at = Pulse(), 0
        # Ray hands a call to either thread, but a renderer or a database may belong to the one that made it.
        self._env_thread = ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(1,))
        self._collector: Collector | None = None

    def call(self, number: int, method: str, *args: Any) -> Any:
        def run() -> Any:
            self._number = number
            return getattr(self, f"_{method}")(*args)

        try:
            return self._env_thread.submit(run).result()
        except Exception as error:
            return Failure.of(error)

    def poll(self, stop_at: int) -> list[int]:
        """Gives the pulse. Calls with numbers up to `stop_at` are cut short."""
        self._stop_at = max(self._stop_at, stop_at)
        return self._pulse.cells.tolist()

    def _probe(self, source: Array, columns: range, seed: int) -> EnvSpec:
        self._collector = Collector(pickle.loads(source.data), [columns], seed, self._pulse)
        self._chooser, self._n_envs = Chooser([columns], seed, self._pulse), len(columns)
        return self._collector.probe()

    def _start(self, spec: EnvSpec, row_example: dict[str, Any], horizon: int) -> None:
        assert self._collector
        self._buffer = allocate(row_example, (horizon + 1, self._n_envs))
        self._collector.start(spec)

    def _load_agent(self, agent: Array) -> None:
        self._agent = unpickled_agent(agent.data, getattr(self, "_agent", None))

    def _collect(self, weights: Array | None, restarts_left: int, is_cut: bool) -> tuple[Tree, Report]:
        assert self._collector
        if weights is not None:
            tensors = tensors_of(self._agent)
            pieces = np.split(weights, np.cumsum([tensor.nbytes for tensor in tensors]))
            for tensor, piece in zip(tensors, pieces, strict=False):
                if piece.size:
                    tensor.data.copy_(torch.tensor(piece).view(tensor.dtype).view(tensor.shape))

        def stop() -> bool:
            return is_cut or self._stop_at >= self._number

        self._chooser.begin(self._buffer, self._agent, stop)
        return self._buffer, self._collector.collect(self._buffer, self._chooser, stop, restarts_left)

    def _ask_parts(self, method: str, *args: Any) -> list[Any]:
        return [getattr(part, method)(*args) for part in (self._collector, self._chooser)]

    def _close(self) -> None:
        if self._collector:
            self._collector.close()
