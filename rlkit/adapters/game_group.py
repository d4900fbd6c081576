"""A group of games. Each row of the buffer is one turn of a seat that the policy holds."""

import copy
import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from rlkit import seeding
from rlkit.adapters import values
from rlkit.adapters.attributes import Assignment, Request
from rlkit.adapters.env_state import prepared
from rlkit.adapters.episode_record import MAX_STEPS
from rlkit.adapters.game_env import MAX_UNPLAYED_GAMES, NEVER_MOVES, GameEnv
from rlkit.adapters.group import Group
from rlkit.adapters.heartbeat import Heartbeat, Phase
from rlkit.adapters.masks import refuse_late_masks
from rlkit.adapters.matches import Match, Opponents, opponents_actions
from rlkit.adapters.source import reset_with_seed
from rlkit.adapters.spaces import Info
from rlkit.adapters.spec import OBSERVATION, STATE, EnvSpec
from rlkit.buffers import Episode, Tree, leaves
from rlkit.buffers.storable import is_storable
from rlkit.errors import Terminated, UsageError


class NewOpponents(NamedTuple):
    """A request to play these opponents from now on."""

    opponents: Opponents
    name: str = "set_opponents"


@dataclass(slots=True)
class _Slot:
    """One env, and what is needed to replay its present game."""

    column: int
    match: Match
    get_mask: Callable[[object, Info], object] | None
    seed: int
    """With a game's number, it gives that game's seed."""
    actions: list[object] = field(default_factory=list)
    env_state: dict[str, object] = field(default_factory=dict)
    attributes: list[Assignment] = field(default_factory=list)
    """What `set_attr` had set when the game began."""
    changes: list[tuple[int, Assignment]] = field(default_factory=list)
    """What it has set since, each after so many turns."""
    length: int = 0
    """The policy's actions in this game."""
    unplayed_games: int = 0
    last_info: Info = field(default_factory=dict)


def _applied(request: Request, slot: _Slot) -> list[object]:
    """Returns the request's results, and records an assignment for the game's replay."""
    results = request.on(slot.match.game.env, 1)
    if isinstance(request, Assignment) and len(slot.actions) < MAX_STEPS:
        slot.changes.append((len(slot.actions), request))
    return results


class GameGroup(Group):
    """Writes turns in the order of play, for `SeatSorter` to arrange by seat. Opponents act in between.

    A row's reward, flags, duration and info are those that its seat got on arriving there. `first` marks a
    seat's first turn in a game, and a row with either flag is its last, whose action is ignored.
    """

    def probe(self, first_env: GameEnv) -> EnvSpec:
        self._slots: list[_Slot] = []
        self._episodes = []
        return self._open(0, first_env)

    def _start(self) -> None:
        for i in range(1, len(self.columns)):
            self._make(i)
        self._restart(range(len(self.columns)))

    def begin(self, buffer: Tree, restarts_left: int) -> None:
        super().begin(buffer, restarts_left)
        self._state[0] = self._carried[0]  # again, because a turn's reward and flags are carried too

    def _step(self, row: int, stop: Callable[[], object] | None) -> None:
        actions = values.one_by_one(self._actions_for_env(self._action[row]), self.spec.action_space)
        waiting = []
        for i, action in enumerate(actions):
            if stop and stop():
                self.hold(slice(row, row + 1), slice(i, None))
                break
            waiting += self._play(row + 1, i, [action])
        self._play_opponents(row + 1, waiting)

    def state_dict(self) -> dict[str, Any]:
        saved = {f"game {slot.column}": self._describe(i, slot) for i, slot in enumerate(self._slots)}
        return super().state_dict() | {key: game for key, game in saved.items() if is_storable(game)}

    def _access(self, request: Request | NewOpponents) -> list[object]:
        if isinstance(request, NewOpponents):
            self.source.opponents = request.opponents
            odds = request.opponents.odds
            self._restart([i for i, slot in enumerate(self._slots) if slot.match.opponent not in odds])
            return []
        results = []
        for i, slot in enumerate(self._slots):
            self._heartbeat.enter(slot.column, Phase.CALL)
            results += _applied(request.for_columns(range(slot.column, slot.column + 1)), slot)
            if request.may_change_the_env:
                self._refresh_mask(i, slot)
        return results

    def _refresh_mask(self, i: int, slot: _Slot) -> None:
        if self.spec.has_mask_method and slot.get_mask and not (slot.match.turn and slot.match.turn.is_done):
            self._mask[0, i] = self._read_mask(slot.get_mask(None, {}))

    def _restore(self, state: Mapping[str, Any]) -> list[int]:
        restarted = []
        for i, slot in enumerate(self._slots):
            has_replayed = self._try_replay(
                i, partial(self._replay, i, slot), state.get(f"game {slot.column}")
            )
            if has_replayed:
                self._states[slot.column].load(state)  # which includes what `call` has changed
            else:
                self._prepare(slot.match.game.env, range(slot.column, slot.column + 1), state)
                slot.seed = seeding.env_seed(self._seed, slot.column)
                restarted.append(i)
        self._restart(restarted)
        return [self.columns[i] for i in restarted]

    def _describe(self, i: int, slot: _Slot) -> dict[str, object]:
        match = slot.match
        return {
            "seed": slot.seed,
            "number": match.number,
            "opponent": match.opponent,
            "actions": list(slot.actions) if len(slot.actions) < MAX_STEPS else None,
            "env_state": slot.env_state,
            "attributes": [tuple(each) for each in slot.attributes if is_storable(each)],
            "changes": [(turns, tuple(each)) for turns, each in slot.changes if is_storable(each)],
            "generator": match.generator.bit_generator.state,
            "memory": list(match.memory.items()),
            "length": slot.length,
            "digest": self._digest(i),
        }

    def _replay(self, i: int, slot: _Slot, saved: Mapping[str, Any]) -> bool:
        """Replays the saved game, and returns whether it has reached the saved turn."""
        match, slot.seed = slot.match, saved["seed"]
        attributes = [Assignment(*each) for each in saved["attributes"]]
        prepared(match.game.env, range(slot.column, slot.column + 1), attributes, saved["env_state"])
        self._begin_game(slot, saved["number"], saved["opponent"])
        slot.attributes, changes = attributes, defaultdict(list)
        for turns, assignment in saved["changes"]:
            changes[turns].append(Assignment(*assignment))
        for turns, action in enumerate(saved["actions"]):
            self._heartbeat.cells[Heartbeat.BEATS] += 1
            for assignment in changes.get(turns, ()):
                _applied(assignment, slot)
            self._take_turn(slot, action)
        match.generator.bit_generator.state, match.memory = saved["generator"], dict(saved["memory"])
        slot.length = saved["length"]
        self._write(0, i, slot)
        for assignment in changes[len(saved["actions"])]:
            _applied(assignment, slot)
        self._refresh_mask(i, slot)
        return saved["opponent"] in self.source.opponents.odds and bool(self._digest(i) == saved["digest"])

    def _digest(self, i: int) -> str:
        match = self._slots[i].match
        assert match.turn
        digest = hashlib.sha256(repr((match.turn.seat, match.turn.is_done, match.returns)).encode())
        for leaf in () if match.turn.terminated else leaves(self._carried.observation):
            digest.update(leaf[0, i].tobytes())
        return digest.hexdigest()[:16]

    def _place(self) -> tuple[int, str]:
        slot = self._slots[self._heartbeat.env - self.columns.start]
        return slot.column, f"in turn {len(slot.actions)} of the game with seed {slot.match.seed}"

    def _make(self, i: int) -> None:
        self._heartbeat.enter(self.columns[i], Phase.CONSTRUCTOR)
        self._require_alike(self._open(i, self.source.make()))

    def _open(self, i: int, env: GameEnv) -> EnvSpec:
        column = self.columns[i]
        seed = seeding.env_seed(self._seed, column)
        self._adopt(column, env)
        self._heartbeat.enter(column, Phase.RESET)
        self._prepare(env.env, range(column, column + 1), {})
        spec = self.source.spec_of(env, *reset_with_seed(env, seed))
        get_mask = spec.mask_source.getter(env) if spec.mask_source else None
        self._slots[i : i + 1] = [_Slot(column, env.match, get_mask, seed)]
        return spec

    def _restart(self, indices: Iterable[int]) -> None:
        """Between batches: drops these envs' games, and starts new ones."""
        self.restarts_left, self.failures, waiting = 0, [], []
        for i in indices:
            self._heartbeat.enter(self.columns[i], Phase.RESET)
            self._begin_game(self._slots[i], self.columns[i], self.source.opponents)
            waiting += self._play(0, i, [])
        self._play_opponents(0, waiting)

    def _begin_game(self, slot: _Slot, number: int, opponents: Opponents | str) -> None:
        """Every game is seeded, because PettingZoo has no standard generator whose state could be saved."""
        slot.env_state, slot.actions, slot.length = self._states[slot.column].save(), [], 0
        slot.attributes = self.source.attributes.for_columns(range(slot.column, slot.column + 1))
        slot.changes = []
        slot.match.begin(seeding.next_seed(slot.seed, number), number, opponents)

    def _take_turn(self, slot: _Slot, action: object) -> None:
        if len(slot.actions) < MAX_STEPS:
            slot.actions.append(action.item() if isinstance(action, np.generic) else copy.deepcopy(action))
        slot.match.step(action)

    def _play_opponents(self, row: int, waiting: Sequence[int]) -> None:
        while waiting:
            self._heartbeat.cells[Heartbeat.BEATS] += 1
            matches = [self._slots[i].match for i in waiting]
            actions = opponents_actions(matches, self.source.opponents)
            moves = zip(waiting, actions, strict=True)
            waiting = [still for i, action in moves for still in self._play(row, i, [action])]

    def _play(self, row: int, i: int, moves: list[object]) -> list[int]:
        """Makes any move, and plays on until the policy's next turn, which it writes into `row`.

        Returns `[i]` if an opponent must move first. A failed env is replaced, if restarts are left.
        """
        slot = self._slots[i]
        self._heartbeat.cells[Heartbeat.ENV] = slot.column
        try:
            return [] if self._reach_own_turn(row, i, slot, moves) else [i]
        except (Exception, SystemExit) as error:
            if isinstance(error, Terminated) or len(self.failures) >= self.restarts_left:
                raise
            self._note_failure(error)
        self._discard(slot.column)
        self._make(i)
        self._begin_game(self._slots[i], slot.column, self.source.opponents)
        self._heartbeat.cells[Heartbeat.PHASE] = Phase.STEP
        return self._play(row, i, [])

    def _reach_own_turn(self, row: int, i: int, slot: _Slot, moves: list[object]) -> bool:
        match = slot.match
        for action in moves:
            assert match.turn
            slot.length += match.turn.seat in match.side and not match.turn.is_done
            self._take_turn(slot, action)
        while True:
            if (turn := match.turn) is None:
                self._end_game(row, slot)
            elif turn.seat in match.side and (match.has_acted[turn.seat] or not turn.is_done):
                self._write(row, i, slot)
                return True
            elif turn.is_done:
                self._take_turn(slot, None)
            else:
                return False

    def _end_game(self, row: int, slot: _Slot) -> None:
        match = slot.match
        slot.unplayed_games = 0 if slot.length else slot.unplayed_games + 1
        if slot.unplayed_games >= MAX_UNPLAYED_GAMES:
            raise UsageError(NEVER_MOVES)
        if match.side_returns:
            info = values.copy_info(slot.last_info) if slot.length else {}
            if result := match.result():
                info |= {**result, "opponent": match.opponent}
            self._episodes.append(Episode(match.side_return, slot.length, info, slot.column, max(0, row - 1)))
        self._begin_game(slot, match.number + 1, self.source.opponents)

    def _write(self, row: int, i: int, slot: _Slot) -> None:
        match, state, spec = slot.match, self._state, self.spec
        assert match.turn
        seat, observation, reward, terminated, truncated, info = match.turn
        slot.last_info, is_first = info, not match.has_acted[seat]
        self._first[row, i], state["seat"][row, i], state["reward"][row, i] = is_first, seat, reward
        state["terminated"][row, i], state["truncated"][row, i] = terminated, truncated
        if spec.duration_key:
            state["duration"][row, i] = 0 if is_first else values.read_duration(info, spec.duration_key)
        for key, shape in spec.step_info.items():
            state["info"][key][row, i] = values.read_step_info(info, key, shape)
        if self._watch_for_masks and info:
            refuse_late_masks(info)
        before = max(row - 1, 0)
        if terminated:  # nothing is learned from this observation, so it may be missing or odd
            self._observation[row, i] = self._observation[before, i]
        else:
            seen = {OBSERVATION: observation, STATE: match.game.state()} if spec.has_state else observation
            self._observation[row, i] = self._read_observation(seen)
        if slot.get_mask:
            raw = None if terminated else slot.get_mask(observation, info)
            self._mask[row, i] = self._read_mask(
                raw, self._mask[before, i] if terminated or truncated else None
            )
