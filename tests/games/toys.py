"""Small games whose every turn can be told from its observation."""

import numpy as np
from gymnasium.spaces import Box, Discrete
from pettingzoo import AECEnv, ParallelEnv

TIC_TAC_TOE = "pettingzoo.classic.tictactoe_v3:env"


class Scripted(AECEnv):
    """Plays a script of (mover, rewards, ends). An observation is (game, move, seat).

    Without a script, each game draws one, with repeated turns, early leavers and truncations.
    """

    def __init__(self, script=None, n_seats=3, fails_at=None):
        self.script, self.possible_agents = script, [f"p{i}" for i in range(n_seats)]
        self.metadata, self.fails_at, self.calls, self.bonus = {}, fails_at, 0, 0

    def observation_space(self, agent):
        return Box(0, 2**24, (3,))

    def action_space(self, agent):
        return Discrete(3)

    def reset(self, seed=None, options=None):
        self.game, self.move, self.agents = seed % 2**24, 0, list(self.possible_agents)
        self.moves = self.script or random_script(self.game, len(self.agents))
        self.rewards, self._cumulative_rewards = (dict.fromkeys(self.agents, 0) for _ in range(2))
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in range(2))
        self.agent_selection, self._skip_agent_selection = f"p{self.moves[0][0]}", None
        self._inform()

    def observe(self, agent):
        return np.array([self.game, self.move, int(agent[1:])], np.float32)

    def step(self, action):
        agent = self.agent_selection
        if self.terminations[agent] or self.truncations[agent]:
            self._was_dead_step(action)
            return
        assert self.infos[agent]["action_mask"][action], "an illegal action"
        self.calls += 1
        assert self.calls != self.fails_at, "a planned failure"
        _, rewards, ends = self.moves[self.move]
        self._cumulative_rewards[agent], self.move = 0, self.move + 1
        self.rewards = {name: rewards[int(name[1:])] + self.bonus for name in self.agents}
        self._accumulate_rewards()
        for seat, end in ends.items():
            (self.terminations if end == "terminated" else self.truncations)[f"p{seat}"] = True
        if self.move < len(self.moves):
            self.agent_selection = f"p{self.moves[self.move][0]}"
        self._deads_step_first()
        self._inform()

    def _inform(self):
        mask = (np.arange(3) != self.move % 3).astype(np.int8)
        self.infos = {agent: {"action_mask": mask, "move": self.move} for agent in self.agents}


def random_script(game, n_seats):
    generator, alive, script = np.random.default_rng(game), list(range(n_seats)), []
    while alive:
        mover, rewards = int(generator.choice(alive)), generator.integers(-2, 3, n_seats).tolist()
        leavers = [seat for seat in alive if generator.random() < 0.15]
        script.append(
            (mover, rewards, {seat: generator.choice(["terminated", "truncated"]) for seat in leavers})
        )
        alive = [seat for seat in alive if seat not in leavers]
    return script


def outcome_of(script, move):
    """Returns the reward, ending and next observed move of the seat that makes `move`."""
    seat, reward = script[move][0], 0
    for later in range(move, len(script)):
        if later > move and script[later][0] == seat:
            return reward, None, later
        reward += script[later][1][seat]
        if seat in script[later][2]:
            return reward, script[later][2][seat], later + 1
    raise AssertionError


class Relay(ParallelEnv):
    """Agent i leaves after i + 2 steps: the last by truncation. All gain 1 for each who names the secret.

    Only the state shows the secret's number, unless `shows` is true.
    """

    def __init__(self, shows=True, sizes=(2, 2, 2)):
        self.possible_agents, self.metadata, self.shows, self.sizes = [0, 1, 2], {}, shows, sizes

    def observation_space(self, agent):
        return Box(0, 9, (self.sizes[agent],))

    def action_space(self, agent):
        return Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents, self.time, self.secret = list(self.possible_agents), 0, seed % 2
        return self._observations(), {agent: {} for agent in self.agents}

    def step(self, actions):
        assert list(actions) == self.agents
        self.time += 1
        rewards = dict.fromkeys(self.agents, sum(int(action == self.secret) for action in actions.values()))
        observations, leaves = self._observations(), {agent: self.time == agent + 2 for agent in self.agents}
        self.agents = [agent for agent in self.agents if not leaves[agent]]
        terminated = {agent: is_leaving and agent < 2 for agent, is_leaving in leaves.items()}
        truncated = {agent: is_leaving and agent == 2 for agent, is_leaving in leaves.items()}
        return observations, rewards, terminated, truncated, {agent: {} for agent in leaves}

    def state(self):
        return np.array([self.secret, self.time], np.float32)

    def _observations(self):
        seen = np.array([self.time, self.secret * self.shows], np.float32)
        return {agent: np.resize(seen, self.sizes[agent]) for agent in self.agents}


def first_legal(observation, mask):
    return 0 if mask is None else int(mask.argmax())
