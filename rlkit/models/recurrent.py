"""The recurrent part of a network: an LSTM or GRU, and its input from the previous action and reward.

It runs one step at a time, or over whole sequences in which episodes may end anywhere.
"""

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

# Padding with up to this many steps costs less than another call of the RNN.
_FREE_PADDING_STEPS = 512


class PreviousStep(nn.Module):
    """Encodes the previous action and reward as inputs of the RNN.

    A step is packed as floats: a 1 and the action's raw values, if used, and then the reward, if used.
    `action_values` has the range of each discrete value in an action, and None for each Box value.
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
        """One-hot encodes the discrete values. The rest are normalised and squashed by a signed logarithm."""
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
        """Returns the normaliser's inputs for N steps: any continuous action values, and any reward."""
        packed = self.pack(action, reward)
        return namespace(packed).stack([packed[:, i] for i in self._real_columns], 1)  # type: ignore[no-any-return]

    def pack(self, action: Sequence[Values], reward: Values) -> Values:
        """Packs the leaves of actions and their rewards [...] into [..., size]."""
        xp = namespace(reward)
        parts: list[Any] = [xp.ones_like(reward), *action] if self.takes_action else []
        parts += [reward] * self.takes_reward
        flat = [part.reshape(*reward.shape, math.prod(part.shape[reward.ndim :])) for part in parts]
        return xp.concatenate([as_float32(part) for part in flat or [reward[..., None][..., :0]]], -1)  # type: ignore[no-any-return]


class Past(NamedTuple):
    """The context of n sequences of L steps. Steps are flat, with step t of sequence i at t * n + i."""

    hidden: Tensor
    """[n, hidden_size]: the recurrent state before the first step."""
    previous: Tensor
    """[L * n, previous.size]: the packed previous action and reward. Zeros at an episode's start."""
    first: Array | None = None
    """[L, n]: true where an episode starts and the state is reset. None for a single step."""
    wants_hidden: bool = False
    """Whether to compute the state after the last step, which rules out padding."""
    cuts: dict[str, object] | None = None
    """The result of `find_cuts(first, wants_hidden)`, if the caller has uploaded it with other data."""


class Memory(nn.Module):
    """An LSTM or GRU. An agent's state per env is `hidden_size` values and then the packed previous step."""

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
            # The gates need a clear signal, and no later layer could learn to scale up small embeddings.
            nn.init.normal_(self.embed.table, std=len(categories) ** -0.5)
        layer: Any = nn.LSTM if self._is_lstm else nn.GRU
        self.rnn = layer(width, width)
        with torch.no_grad():
            for weight in (self.rnn.weight_ih_l0, self.rnn.weight_hh_l0):
                nn.init.orthogonal_(weight)
            self.rnn.bias_ih_l0.zero_()
            self.rnn.bias_hh_l0.zero_()
            # In both LSTM and GRU, the second gate keeps the old state. These biases give the units time
            # scales of 2 to 50 steps (Tallec and Ollivier, 2018), so an early cue can reach a late reward.
            self.rnn.bias_hh_l0[width : 2 * width] = keep = torch.linspace(0, 4, width)
            if self._is_lstm:
                self.rnn.bias_hh_l0[:width] = -keep

    def forward(
        self, dense: Tensor | None, indices: Tensor | None, past: Past
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the output at every step, and the hidden state after the last step."""
        if self.previous.size:
            previous_features = self.previous(past.previous)
            dense = previous_features if dense is None else torch.cat([dense, previous_features], 1)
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
        """Cuts sequences into segments at episode starts, and runs segments of similar length together."""

        def on_device(array: Array) -> Tensor:
            return torch.from_numpy(array).to(x.device, non_blocking=x.is_cuda)

        cuts = map_nested(on_device, past.cuts or find_cuts(first, past.wants_hidden), np.ndarray)
        initial = past.hidden[cuts["columns"]] * cuts["goes_on"][:, None]
        outputs, finals = [], []
        for group, step_indices in cuts["groups"]:
            hidden = [part.contiguous()[None] for part in initial[group].split(self.width, 1)]
            inputs = x.index_select(0, step_indices.ravel()).view(*step_indices.shape, -1)
            output, final = self.rnn(inputs, tuple(hidden) if self._is_lstm else hidden[0])
            outputs.append(output.flatten(0, 1))
            finals.append((torch.cat(final, 2) if self._is_lstm else final)[0])
        output = torch.cat(outputs).index_select(0, cuts["places"])
        return output, torch.cat(finals)[cuts["lasts"]] if past.wants_hidden else None


def find_cuts(first: Array, wants_hidden: bool) -> dict[str, object]:
    """Returns the index arrays that cut sequences into segments, batch the segments and restore the order.

    - columns: the sequence that each segment belongs to.
    - goes_on: whether each segment continues an episode, and so starts from the given state.
    - groups: for each batch, its segments and their flat step indices [length, segments].
    - places: the position of each step in the batches' concatenated outputs.
    - lasts: with `wants_hidden`, the position of each sequence's last segment among the batches' segments.
    """
    n_rows, n = first.shape
    columns, starts = np.nonzero((first | (np.arange(n_rows) == 0)[:, None]).T)
    lengths = np.diff(columns * n_rows + starts, append=n * n_rows)
    groups, batches = _like_lengths(lengths, exact=wants_hidden), []
    positions, n_done = np.empty(first.size, np.int64), 0
    for group in groups:
        steps = np.arange(lengths[group[0]])[:, None]
        is_real = steps < lengths[group]
        step_indices = np.where(is_real, (starts[group] + steps) * n + columns[group], 0)
        batches.append((group, step_indices))
        positions[step_indices[is_real]] = n_done + np.flatnonzero(is_real)
        n_done += step_indices.size
    cuts = {
        "columns": columns,
        "goes_on": ~first[starts, columns],
        "groups": batches,
        "places": positions,
    }
    if wants_hidden:
        cuts["lasts"] = np.concatenate(groups).argsort()[np.flatnonzero(starts + lengths == n_rows)]
    return cuts


def _like_lengths(lengths: Array, exact: bool) -> list[Array]:
    """Groups indices by similar length, longest first. Padding at most doubles the size of a large group."""
    remaining, groups = np.argsort(-lengths, kind="stable"), []
    while len(remaining):
        real = np.cumsum(lengths[remaining])
        padding = lengths[remaining[0]] * np.arange(1, len(remaining) + 1) - real
        size = np.count_nonzero(padding <= (0 if exact else np.maximum(real, _FREE_PADDING_STEPS)))
        groups.append(remaining[:size])
        remaining = remaining[size:]
    return groups
