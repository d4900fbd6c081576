"""The user's functions that run after each update."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from rlkit.buffers import Batch, storable
from rlkit.errors import UsageError, warn

Callback = Callable[[Any, Batch, dict[str, float]], Mapping[str, Any] | bool | None]
"""Takes the runner, the batch and the log's row. It may return new columns, or False to stop the run."""


class Callbacks:
    """Calls each callback in turn. Those with `state_dict` and `load_state_dict` are checkpointed."""

    def __init__(self, callbacks: Sequence[Callback] = (), runner: Any = None) -> None:
        if not isinstance(callbacks, list | tuple) or not all(map(_is_a_function, callbacks)):
            raise UsageError(
                "callbacks must be a list of functions, or of objects with __call__, that take "
                f"(runner, batch, row), not {callbacks!r:.200}"
            )
        self._callbacks, self._runner = list(callbacks), runner
        self.stateful: dict[str, Any] = {}
        """By class name, and by position among those of one class."""
        counts = Counter[str]()
        for callback in callbacks:
            holder: Any = getattr(callback, "__self__", callback)  # a method's state is its object's
            if hasattr(holder, "state_dict") and not any(holder is each for each in self.stateful.values()):
                name = type(holder).__name__
                if not hasattr(holder, "load_state_dict"):
                    raise UsageError(f"The callback {name} has state_dict, so it needs load_state_dict too.")
                if not storable.is_storable(holder.state_dict()):
                    raise UsageError(
                        f"The state_dict of the callback {name} must hold only {storable.KINDS}."
                    )
                counts[name] += 1
                self.stateful[f"{name} {counts[name]}"] = holder

    def __bool__(self) -> bool:
        return bool(self._callbacks)

    def columns(self, batch: Batch, row: Mapping[str, float]) -> dict[str, float]:
        """Returns what the callbacks add to `row`. Each callback sees what those before it have added."""
        added: dict[str, float] = {}
        for callback in self._callbacks:
            name, own_row = getattr(callback, "__name__", type(callback).__name__), {**row, **added}
            try:
                result = callback(self._runner, batch, own_row)
            except TypeError as error:
                if batch.info is None and "NoneType" in str(error):
                    error.add_note("If this is about batch.info, give the sampler step_info_keys=[...].")
                raise
            if not isinstance(result, Mapping | bool | None) and not _is_an_arrays_bool(result):
                raise UsageError(
                    f"The callback {name} returned {result!r:.100}. It may return a dict of new columns, "
                    "None, or False to stop the run."
                )
            if isinstance(result, Mapping):
                own_row |= result
            elif result is not None and not result:
                self._runner.stop(name)
            for key, value in own_row.items():
                if key not in row:
                    added[key] = _column(name, key, value)
                elif value is not row[key]:
                    raise UsageError(f"The callback {name} sets the log's own column {key!r}. Rename yours.")
        return added

    def state_dict(self) -> dict[str, object]:
        """A state that no checkpoint can hold is left out, so that the weights are still saved."""
        states = {name: holder.state_dict() for name, holder in self.stateful.items()}
        for name in [name for name, state in states.items() if not storable.is_storable(state)]:
            del states[name]
            warn(f"The state of the callback {name} is not saved. It must hold only {storable.KINDS}.")
        return states

    def load_state_dict(self, state: Mapping[str, object]) -> None:
        if unclaimed := sorted(state.keys() - self.stateful.keys()):
            raise UsageError(
                f"The checkpoint has the state of the callbacks {unclaimed}, which would be lost. "
                "Pass them in callbacks= again."
            )
        for name, holder in self.stateful.items():
            if name in state:
                holder.load_state_dict(state[name])
            else:
                warn(f"The checkpoint has no state of the callback {name}, which starts afresh.")


def _is_a_function(callback: object) -> bool:
    return callable(callback) and not isinstance(callback, type)


def _is_an_arrays_bool(value: object) -> bool:
    return getattr(value, "dtype", None) in ("bool", torch.bool) and getattr(value, "ndim", None) == 0


def _column(callback: str, key: object, value: Any) -> float:
    try:
        if isinstance(key, str) and not isinstance(value, str):
            return float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, RuntimeError):
        pass
    raise UsageError(
        f"A column has a name and one number, but the callback {callback} gave {key!r}: {value!r:.100}"
    )
