"""The device sampler's interface to a torch vector env."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box
from gymnasium.vector import AutoresetMode, VectorEnv
from torch import Tensor

from rlkit.adapters import spaces, values, vector
from rlkit.adapters.env_state import prepared
from rlkit.adapters.game_env import GameEnv
from rlkit.adapters.games import SEAT_KEY
from rlkit.adapters.masks import MaskReader, refuse_late_masks
from rlkit.adapters.source import EnvSource
from rlkit.adapters.spaces import Info
from rlkit.adapters.tensor_reader import TensorReader
from rlkit.adapters.vector_info import batched_info, info_of
from rlkit.adapters.wrappers import OwnRewards
from rlkit.buffers import to_device
from rlkit.buffers.tree import map_nested, tensors_in
from rlkit.errors import UsageError

Results = dict[tuple[Any, ...], Tensor]
"""A step's tensors [N, ...], each under a key such as ("reward",), ("info", "success") or ("input", 0).

"input" holds the policy's inputs (see `TensorReader`), and "final" those of a final observation.
"own reward" is the reward before any normalising wrapper. In a game, "seat rewards" has one for each seat,
and "reward" is their mean.
"""


class TensorGroup:
    """Returns each step as `Results`, whatever format the env uses.

    A pure env is one whose step only calls a stateless `transition`. Its state is passed in and returned
    as a list of tensors. For any other env, that list is empty.
    """

    def __init__(self, source: EnvSource, env: object, n_envs: int, device: torch.device, seed: int) -> None:
        if not isinstance(env, VectorEnv):
            raise UsageError(
                _needs_tensors(
                    f"{source.name} is {'a game in Python' if isinstance(env, GameEnv) else 'a single env'}"
                )
            )
        if env.num_envs != n_envs:
            raise UsageError(
                f"{source.name} made a vector env of {env.num_envs}, but n_envs is {n_envs}. Set n_envs to "
                "that, or let the factory take the number, as in `lambda num_envs, device: ...`."
            )
        if (mode := vector.autoreset_mode(env)) is AutoresetMode.DISABLED:
            raise UsageError(
                "This vector env never resets by itself. Give it the autoreset mode NextStep or SameStep."
            )
        self.source, self.env, self.n_envs, self.device = source, env, n_envs, device
        self.resets_in_same_step = mode is AutoresetMode.SAME_STEP
        self.prepare({})
        observation, info = self._reset(seed)
        if not (tensors := tensors_in(dict(observation) if hasattr(observation, "keys") else observation)):
            raise UsageError(_needs_tensors(f"{source.name} gives no tensors"))
        first_reset = (
            vector.observation_of(observation, 0, n_envs, env.single_observation_space),
            info_of(info, 0, n_envs),
        )
        self.spec = spec = source.spec_of(vector.FirstOfVector(env), *first_reset)
        if spec.game and self.resets_in_same_step:
            raise UsageError("A game on tensors must reset at the next step, as a TensorEnv does.")
        masks = spec.mask_source
        method = vector.mask_method(env, masks.key) if masks and masks.place == "method" else None
        self.reader = TensorReader(spec, n_envs, device, method)
        self._own_rewards = OwnRewards.of(env)
        self._watch_for_masks = (
            source.settings.masks and not masks and spaces.choices(spec.action_space) is not None
        )
        self._prepare_actions(tensors[0].device)
        self.is_pure = (
            _is_pure(env)
            and not (self.resets_in_same_step or method)
            and tensors[0].device.type == device.type
        )
        self.noise_size: int = getattr(env, "noise_size", 0) if self.is_pure else 0
        self._record_start(observation, info)
        if masks:
            raw = masks.getter(vector.FirstOfVector(env))(*first_reset)
            if (
                MaskReader(spec.action_space, masks).read(raw) != self.start[0][-1][0].numpy(force=True)
            ).any():
                raise UsageError(
                    f"in device mode, the mask from {masks} must be one tensor [{n_envs}, {spec.mask_size}]"
                )

    def prepare(self, saved: Mapping[str, object]) -> None:
        """Applies what `set_attr` has set, and then the env's own saved state."""
        self.env_state = prepared(self.env, range(self.n_envs), self.source.attributes.all(), saved)

    def show_state(self, state: Sequence[Tensor]) -> None:
        """A pure env's state is kept outside it. This lets the env's methods see that state."""
        if self.is_pure:
            self.env.state = map_nested(lambda index: state[index], self._state_nesting, int)  # type: ignore[attr-defined]

    def take_state(self, state: Sequence[Tensor]) -> None:
        """After `show_state`: copies back a state that one of the env's methods has replaced."""
        if self.is_pure:
            shown = _in_order_of(self._state_nesting, self.env.state)  # type: ignore[attr-defined]
            copies = [each.clone() for each in self._checked_state(shown, state)]  # they may view `state`
            for kept, new in zip(state, copies, strict=True):
                kept.copy_(new)

    def reset(self, seed: int) -> None:
        self._record_start(*self._reset(seed))

    def step(
        self, state: Sequence[Tensor], action: Sequence[Tensor], noise: Tensor
    ) -> tuple[list[Tensor], Results]:
        """Returns the next state and the results. `action` is a list of leaves. `noise` is for pure envs."""
        leaves = [self._for_env(leaf, *form) for leaf, form in zip(action, self._action_forms, strict=True)]
        nested = map_nested(lambda index: leaves[index], self._action_nesting, int)
        if self.is_pure:
            nested_state = map_nested(lambda index: state[index], self._state_nesting, int)
            after, *outputs = self.env.transition(nested_state, nested, noise)  # type: ignore[attr-defined]
            return self._checked_state(_in_order_of(self._state_nesting, after), state), self._results(
                *values.five_values(outputs)
            )
        results = self._results(*vector.step(self.env, nested, self._own_rewards))
        if self._own_rewards:
            results["own reward",] = self.reader.fitted(self._own_rewards.latest, "the reward", torch.float32)
        return [], results

    def _results(
        self, observation: object, reward: object, terminated: object, truncated: object, info: object
    ) -> Results:
        reader, info = self.reader, info if type(info) is dict else batched_info(info, self.n_envs)
        if self._watch_for_masks:
            refuse_late_masks(info)
        results: Results = {}
        if game := self.spec.game:
            results["seat rewards",] = reader.fitted(reward, "the reward", torch.float32, (len(game.seats),))
            reward, results["seat",] = results["seat rewards",].mean(1), self._seat_in(info)
        results |= {
            ("reward",): reader.fitted(reward, "the reward", torch.float32),
            ("terminated",): reader.fitted(terminated, "terminated", torch.bool),
            ("truncated",): reader.fitted(truncated, "truncated", torch.bool),
        }
        results |= {("input", i): leaf for i, leaf in enumerate(reader.policy_inputs(observation, info))}
        results |= {("info", key): numbers for key, numbers in reader.numbers(info).items()}
        for key, shape in self.spec.step_info.items():
            if (entries := reader.step_info(info, key, shape)) is not None:
                results["step info", key] = entries
        if finals := reader.finals(info):
            if not self.resets_in_same_step:
                raise UsageError(
                    "it gives final observations, so it seems to reset in the same step. Say so with "
                    'metadata["autoreset_mode"] = AutoresetMode.SAME_STEP'
                )
            results |= {("final", i): leaf for i, leaf in enumerate(finals[0])} | {("has final",): finals[1]}
        return results

    def _seat_in(self, info: Any) -> Tensor:
        if SEAT_KEY not in info:
            raise UsageError(f"a game on tensors must say who is to move, in info[{SEAT_KEY!r}]")
        return self.reader.fitted(info[SEAT_KEY], f"info[{SEAT_KEY!r}]", torch.int64)

    def _reset(self, seed: int) -> tuple[Any, Info]:
        return vector.reset_with_seeds(self.env, seed, range(self.n_envs))

    def _record_start(self, observation: object, info: Info) -> None:
        state = self.env.state if self.is_pure else ()  # type: ignore[attr-defined]
        indices = itertools.count()
        self._state_nesting = map_nested(lambda _: next(indices), state)
        self.start = self.reader.policy_inputs(observation, info), _in_order_of(self._state_nesting, state)
        """The policy's inputs and the env's state after the last reset."""
        self.first_seat = self._seat_in(info) if self.spec.game else None

    def _prepare_actions(self, device: torch.device) -> None:
        self._action_device, space = device, self.spec.action_space
        self._action_nesting = spaces.nest(space, itertools.count())
        self._action_forms: list[tuple[torch.dtype, list[Tensor]]] = []
        for leaf in spaces.leaf_spaces(space):
            bounds = (leaf.low, leaf.high) if isinstance(leaf, Box) else ()
            dtype = to_device(np.zeros((), leaf.dtype), device).dtype
            # The bounds are floats, so that an integer action is clipped before it can overflow.
            kind = dtype if dtype.is_floating_point else torch.float32
            self._action_forms.append((dtype, [to_device(np.array(x), device).to(kind) for x in bounds]))

    def _for_env(self, action: Tensor, dtype: torch.dtype, bounds: Sequence[Tensor]) -> Tensor:
        """Returns the action with its space's dtype and bounds. The env may keep or change the result."""
        if not bounds:
            return action.to(self._action_device, dtype, copy=not self.is_pure)
        action = action.to(self._action_device, bounds[0].dtype)
        return (action if dtype.is_floating_point else action.round()).clamp(*bounds).to(dtype)

    def _checked_state(self, after: list[Tensor], before: Sequence[Tensor]) -> list[Tensor]:
        forms = [[(tuple(each.shape), each.dtype) for each in state] for state in (after, before)]
        if forms[0] != forms[1]:
            raise UsageError(
                f"transition must give a state in the form that it got, {forms[1]}, not {forms[0]}"
            )
        return after


def _is_pure(env: spaces.VectorEnv) -> bool:
    """True only if `step` is `rlkit_envs.TensorEnv.step`, because an override must not be skipped."""
    return getattr(env.step, "only_calls_transition", False) and not getattr(env, "render_mode", None)


def _in_order_of(nesting: object, state: object) -> list[Tensor]:
    """Returns the tensors of `state` in the order of `nesting`, whatever the order of its dict keys."""
    if isinstance(nesting, dict) and isinstance(state, dict) and nesting.keys() == state.keys():
        return [leaf for key in nesting for leaf in _in_order_of(nesting[key], state[key])]
    if isinstance(nesting, tuple | list) and isinstance(state, tuple | list) and len(nesting) == len(state):
        return [leaf for pair in zip(nesting, state, strict=True) for leaf in _in_order_of(*pair)]
    if not (isinstance(nesting, int) and isinstance(state, Tensor)):
        raise UsageError("the state must be tensors in plain tuples and dicts, nested alike at every step")
    return [state]


def _needs_tensors(problem: str) -> str:
    return (
        f"Device mode needs a vector env in torch, but {problem}. Choose another mode, or put "
        "gymnasium.wrappers.vector.NumpyToTorch around a vector env."
    )
