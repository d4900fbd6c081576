"""Self-play against a league of the policy's past selves."""

import copy
import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rlkit import checks
from rlkit.adapters.matches import SELF
from rlkit.agents import NetworkAgent
from rlkit.agents.opponents import as_opponent
from rlkit.buffers import Batch
from rlkit.runners.learner import Learner
from rlkit.runners.stopping import Interval
from rlkit.samplers import Sampler

# The share of games against the present policy, in which every seat's experience is learned from.
_SELF_PLAY = 0.5
# A member that is always beaten still gets some games, in case the policy forgets how.
_MIN_WEIGHT = 0.01
# How much earlier results still count after each new member, because the policy has changed since.
_KEPT_RESULTS = 0.5
_BATCHES_PER_MEMBER = 5


@dataclass
class _Member:
    agent: NetworkAgent
    points: float = 0.0
    """What the policy has scored against it: 1 for a win, and a half for a draw."""
    games: float = 0.0

    @property
    def score(self) -> float:
        """The policy's mean points, starting from an even match."""
        return (self.points + 0.5) / (self.games + 1)


class League:
    """Keeps up to `size` past copies of `agent` as the sampler's opponents, and adds one every `every_steps`.

    A member is drawn with odds (1 - score)², where the score is the policy's against it, as in prioritised
    fictitious self-play (Vinyals et al., 2019). In a full league, the newcomer replaces the easiest member.
    `Runner` passes its `learner`, so that the opponents reach the samplers of all ranks.
    """

    def __init__(
        self,
        sampler: Sampler,
        agent: NetworkAgent,
        size: int = 8,
        every_steps: int | None = None,
        *,
        learner: Learner | None = None,
    ) -> None:
        self._envs, self._agent, self._size = learner or sampler, agent, checks.count("size", size)
        batch_size = sampler.n_envs * sampler.n_rows * (learner.n_ranks if learner else 1)
        self._every = checks.count("every_steps", every_steps or _BATCHES_PER_MEMBER * batch_size)
        self._interval = Interval(self._every, self._envs.steps)
        # A policy that holds only some seats never meets its present self.
        self._self_play = 0.0 if sampler.spec.own_seats else _SELF_PLAY
        self._members: dict[str, _Member] = {}
        self._add_member()

    @property
    def scores(self) -> dict[str, float]:
        """The policy's recent score against each member, from 0 to 1."""
        return {name: member.score for name, member in self._members.items()}

    def add(self, batch: Batch) -> dict[str, float]:
        """Call after each update. Counts results, adds any member that is due, and returns figures to log."""
        for info in (episode.info for episode in batch.episodes):
            if member := self._members.get(str(info.get("opponent"))):
                member.points += info["win"] + info["draw"] / 2
                member.games += 1
        row = {"league_score": min(self.scores.values()), "league_members": float(len(self._members))}
        if self._interval.passed(self._envs.steps):
            self._add_member()
        return row

    def state_dict(self) -> dict[str, Any]:
        members = self._members.items()
        return {
            "members": {name: (each.agent.state_dict(), each.points, each.games) for name, each in members},
            "odds": self._odds,
            "steps": self._envs.steps,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._members = {}
        for name, (weights, points, games) in state["members"].items():
            self._members[name] = _Member(self._snapshot(), points, games)
            self._members[name].agent.load_state_dict(weights)
        self._interval, odds = Interval(self._every, state["steps"]), state["odds"]
        while len(self._members) > self._size:
            del self._members[self._easiest()]
            odds = league_odds(self.scores, self._self_play)
        self._seat(odds)

    def _easiest(self) -> str:
        return max(self._members, key=lambda name: self._members[name].score)

    def _snapshot(self) -> NetworkAgent:
        return copy.deepcopy(self._agent).cpu().requires_grad_(False)

    def _add_member(self) -> None:
        members = self._members
        unused = (name for i in itertools.count(1) if (name := f"member {i}") not in members)
        # A newcomer takes over the name of the member that it replaces, and so any games under way.
        place = next(unused) if len(members) < self._size else self._easiest()
        for member in members.values():
            member.points, member.games = _KEPT_RESULTS * member.points, _KEPT_RESULTS * member.games
        members[place] = _Member(self._snapshot())
        self._seat(league_odds(self.scores, self._self_play))

    def _seat(self, odds: Mapping[str, float]) -> None:
        self._odds = dict(odds)
        # As opponents they are not copied again, which is safe because a member never changes.
        opponents = {name: as_opponent(each.agent) for name, each in self._members.items()}
        self._envs.set_opponents(opponents, self._odds)


def league_odds(scores: Mapping[str, float], self_play: float) -> dict[str, float]:
    """Returns the chance of meeting each member, and under "self" the present policy."""
    weights = {name: max((1 - score) ** 2, _MIN_WEIGHT) for name, score in scores.items()}
    odds = {name: (1 - self_play) * weight / sum(weights.values()) for name, weight in weights.items()}
    return odds | ({SELF: self_play} if self_play else {})
