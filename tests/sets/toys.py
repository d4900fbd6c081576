import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Graph, GraphInstance, Sequence


class PickLargest(gymnasium.Env):
    """One step: pick the item with the largest first value, among 1 to `size` items."""

    def __init__(self, size=5, kind="stacked"):
        self.size, self.kind, self.action_space = size, kind, Discrete(size)
        item = Box(0, 1, (2,))
        self.observation_space = {
            "stacked": Sequence(item, stack=True),
            "tuple": Sequence(item),
            "dict": Dict({"jobs": Sequence(Dict({"size": item, "kind": Discrete(3)})), "time": Box(0, 1)}),
        }[kind]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.items = self.np_random.random((self.np_random.integers(1, self.size + 1), 2), np.float32)
        if self.kind == "dict":
            return {"jobs": tuple({"size": item, "kind": 1} for item in self.items), "time": [0.5]}, {}
        return self.items if self.kind == "stacked" else tuple(self.items), {}

    def step(self, action):
        assert action < len(self.items), "padding was picked"
        return None, float(action == self.items[:, 0].argmax()), True, False, {}


class PickNeighbour(gymnasium.Env):
    """One step: pick the node that the marked node's edge leads to. All other nodes look alike."""

    def __init__(self, size=5):
        self.size, self.action_space = size, Discrete(size)
        self.observation_space = Graph(Box(0, 1, (1,)), Discrete(2))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        ring = self.np_random.permutation(self.np_random.integers(3, self.size + 1))
        self.target, links = ring[1], np.stack([ring, np.roll(ring, -1)], 1)
        nodes = (np.arange(len(ring)) == ring[0]).astype(np.float32)[:, None]
        return GraphInstance(nodes, np.zeros(len(ring), int), links), {}

    def step(self, action):
        return None, float(action == self.target), True, False, {}


class Crowd(PickLargest):
    """The action does not pick an item: it says whether there are more than two."""

    def __init__(self, size=5):
        super().__init__(size)
        self.action_space = Discrete(2)

    def step(self, action):
        return None, float(action == (len(self.items) > 2)), True, False, {}
