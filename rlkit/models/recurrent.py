"""The recurrent part of a network, run over whole sequences whose episodes may end anywhere."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rlkit.buffers import Array
from rlkit.buffers.arrays import Values, as_float32, namespace
from rlkit.buffers.tree import map_nested
from rlkit.models.inputs import NormalizedInput
from rlkit.models.layers import Mlp, require_room_for

# Padding of up to this many rows costs less than another call of the RNN.
_FREE_PADDING = 512


class PreviousStep(nn.Module):
    """A step is packed as floats: 1 and the action's raw values, if wanted, and then the reward, if wanted.

    `action_values` has, for each value in an action, the range that it is one of, or None for a Box's.
    """

    one_hot_columns: Tensor
    one_hot_values: Tensor
    real_columns: Tensor

    def __init__(self, action_values: Sequence[range | None], takes_reward: bool) -> None:
        super().__init__()
        self.takes_action, self.takes_reward = bool(action_values), takes_reward
        self.size = self.takes_action + len(action_values) + takes_reward
        one_hot = [(i, value) for i, values in enumerate(action_values, 1) for value in values or ()]
        real = [i for i, values in enumerate(action_values, 1) if values is None]
        real += [self.size - 1] * takes_reward
        self.n_features = len(one_hot) + len(real)
        for name, entries in (
            ("one_hot_columns", [column for column, _ in one_hot]),
            ("one_hot_values", [value for _, value in one_hot]),
            ("real_columns", real),
        ):
            self.register_buffer(name, torch.tensor(entries, dtype=torch.int64), persistent=False)
        self._real_columns, self.normalizer = real, NormalizedInput((len(real),)) if real else None

    def forward(self, packed: Tensor) -> Tensor:
        """Discrete values become one-hot, and the rest are normalised, and squeezed by a signed logarithm."""
        features = []
        if len(self.one_hot_columns):
            features.append(
                (packed.index_select(1, self.one_hot_columns) == self.one_hot_values) * packed[:, :1]
            )
        if self.normalizer:
            real = self.normalizer(packed.index_select(1, self.real_columns))
            features.append(real.sign() * real.abs().log1p())
        return torch.cat(features, 1)

    def real_values(self, action: Sequence[Values], reward: Values) -> Values:
        """What the normaliser takes of some steps [N]."""
        packed = self.pack(action, reward)
        return namespace(packed).stack([packed[:, i] for i in self._real_columns], 1)  # type: ignore[no-any-return]

    def pack(self, action: Sequence[Values], reward: Values) -> Values:
        """[..., size], from the leaves of some actions and their rewards [...]."""
        xp = namespace(reward)
        parts: list[Any] = [xp.ones_like(reward), *action] if self.takes_action else []
        parts += [reward] * self.takes_reward
        flat = [part.reshape(*reward.shape, math.prod(part.shape[reward.ndim :])) for part in parts]
        return xp.concatenate([as_float32(part) for part in flat or [reward[..., None][..., :0]]], -1)  # type: ignore[no-any-return]


class Past(NamedTuple):
    """What came before L rows of n sequences. The rows are flat, with row t of sequence i at t * n + i."""

    hidden: Tensor
    """[n, hidden_size], before the first row."""
    previous: Tensor
    """[L * n, previous.size]: for each row, the step before it. Zeros at an episode's start."""
    first: Array | None = None
    """[L, n]: where an episode starts, and the state is reset. None for a single step."""
    wants_hidden: bool = False
    """Whether to work out the state after a sequence, which rules out padding."""
    cuts: dict[str, Any] | None = None
    """`find_cuts(first, wants_hidden)` on the device, from a caller that uploads it with something else."""


class Memory(nn.Module):
    """An LSTM or GRU. An agent's state for one env is `hidden_size` values and then the previous step."""

    def __init__(
        self, n_dense: int, categories: Sequence[int], kind: str, width: int, previous: PreviousStep
    ) -> None:
        super().__init__()
        self.width, self.previous, self._is_lstm = width, previous, kind == "lstm"
        gates = 4 if self._is_lstm else 3
        require_room_for({f"the {kind} of recurrent_size {width:,}": 2 * gates * width**2})
        self.hidden_size = 2 * width if self._is_lstm else width
        self.embed = Mlp(n_dense + previous.n_features, categories, [width], "tanh", gain=1.0)
        if self.embed.table is not None:
            # No layer follows that could learn to magnify small rows, and gates need a clear signal.
            nn.init.normal_(self.embed.table, std=len(categories) ** -0.5)
        layer: Any = nn.LSTM if self._is_lstm else nn.GRU
        self.rnn = layer(width, width)
        with torch.no_grad():
            for weight in (self.rnn.weight_ih_l0, self.rnn.weight_hh_l0):
                nn.init.orthogonal_(weight)
            self.rnn.bias_ih_l0.zero_()
            self.rnn.bias_hh_l0.zero_()
            # The second gate keeps the old state, in both kinds. These biases start the units at time scales
            # from 2 to 50 steps (Tallec and Ollivier, 2018), so that an early cue can reach a late reward.
            self.rnn.bias_hh_l0[width : 2 * width] = keep = torch.linspace(0, 4, width)
            if self._is_lstm:
                self.rnn.bias_hh_l0[:width] = -keep

    def forward(self, dense: Tensor | None, indices: Tensor | None, past: Past) -> tuple[Tensor, Any]:
        """The output for each row, and the hidden state after the last row."""
        if self.previous.size:
            before = self.previous(past.previous)
            dense = before if dense is None else torch.cat([dense, before], 1)
        x = self.embed(dense, indices).float().tanh()
        with torch.autocast(x.device.type, enabled=False):
            return self._step(x, past.hidden) if past.first is None else self._unroll(x, past.first, past)

    def _step(self, x: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        rnn = self.rnn
        weights = rnn.weight_ih_l0, rnn.weight_hh_l0, rnn.bias_ih_l0, rnn.bias_hh_l0
        if not self._is_lstm:
            return (output := torch.gru_cell(x, hidden, *weights)), output
        output, cell = torch.lstm_cell(x, hidden.chunk(2, 1), *weights)
        return output, torch.cat([output, cell], 1)

    def _unroll(self, x: Tensor, first: Array, past: Past) -> tuple[Tensor, Tensor | None]:
        """Cuts the sequences where episodes start, and runs pieces of like length side by side."""

        def placed(array: Array) -> Tensor:
            return torch.from_numpy(array).to(x.device, non_blocking=x.is_cuda)

        cuts = map_nested(placed, past.cuts or find_cuts(first, past.wants_hidden), np.ndarray)
        initial = past.hidden[cuts["columns"]] * cuts["goes_on"][:, None]
        outputs, finals = [], []
        for group, rows in cuts["groups"]:
            hidden = [part.contiguous()[None] for part in initial[group].split(self.width, 1)]
            inputs = x.index_select(0, rows.ravel()).view(*rows.shape, -1)
            output, final = self.rnn(inputs, tuple(hidden) if self._is_lstm else hidden[0])
            outputs.append(output.flatten(0, 1))
            finals.append((torch.cat(final, 2) if self._is_lstm else final)[0])
        output = torch.cat(outputs).index_select(0, cuts["places"])
        return output, torch.cat(finals)[cuts["lasts"]] if past.wants_hidden else None


def find_cuts(first: Array, wants_hidden: bool) -> dict[str, Any]:
    """The arrays by which sequences are cut into pieces, run in groups, and put together again."""
    n_rows, n = first.shape
    columns, starts = np.nonzero((first | (np.arange(n_rows) == 0)[:, None]).T)
    lengths = np.diff(columns * n_rows + starts, append=n * n_rows)
    groups, rows_of_groups = _like_lengths(lengths, exact=wants_hidden), []
    place_of, n_done = np.empty(first.size, np.int64), 0
    for group in groups:
        steps = np.arange(lengths[group[0]])[:, None]
        is_real = steps < lengths[group]
        rows = np.where(is_real, (starts[group] + steps) * n + columns[group], 0)
        rows_of_groups.append((group, rows))
        place_of[rows[is_real]] = n_done + np.flatnonzero(is_real)
        n_done += rows.size
    cuts = {
        "columns": columns,
        "goes_on": ~first[starts, columns],
        "groups": rows_of_groups,
        "places": place_of,
    }
    if wants_hidden:
        cuts["lasts"] = np.concatenate(groups).argsort()[np.flatnonzero(starts + lengths == n_rows)]
    return cuts


def _like_lengths(lengths: Array, exact: bool) -> list[Array]:
    """Groups of indices, each with its longest first. Padding to that at most doubles a large group."""
    left, groups = np.argsort(-lengths, kind="stable"), []
    while len(left):
        real = np.cumsum(lengths[left])
        padding = lengths[left[0]] * np.arange(1, len(left) + 1) - real
        size = np.count_nonzero(padding <= (0 if exact else np.maximum(real, _FREE_PADDING)))
        groups.append(left[:size])
        left = left[size:]
    return groups
