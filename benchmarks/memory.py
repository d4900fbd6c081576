"""What the memory check counts, beside what a command really takes. Linux only."""

import json
import re
import resource
import subprocess
import sys
import tempfile

import gymnasium
import numpy as np
import psutil
import tyro
from gymnasium.spaces import Box, Discrete

from rlkit.buffers import memory
from rlkit.cli.main import main as rlkit

BLANK = "--env Blank-v0 --env-args"
CASES = {
    "saving": f"train ppo {BLANK} states=150000 --horizon 16 --iterations 3",
    "recurrent": "train ppo --env CartPole-v1 --agent.recurrent lstm --agent.recurrent-size 3000 --horizon 8 "
    "--iterations 2",
    "images": "train a2c --env Blank-v0 --horizon 128 --iterations 2",
    "masks": f"train ppo {BLANK} states=4 actions=70000 --iterations 2 --algo.epochs 1",
    "record": "record random --env Blank-v0 --episodes 100 --out demos",
    "dqn-images": "train dqn --env Blank-v0 --algo.replay-size 5000 --algo.minibatch-size 1024 --steps 1300",
    "r2d1": "train r2d1 --env CartPole-v1 --agent.recurrent-size 1024 --algo.replay-size 5000 --steps 1300",
    "sac": "train sac --env Pendulum-v1 --agent.hidden 3000 3000 --algo.learning-starts 28 --steps 32",
}
# These only look ahead, to refuse early. The same bytes are checked again as they are taken.
LOOKING_AHEAD = re.compile(r"learning|a replay|recording [\d,]+ (more )?episodes")


class Blank(gymnasium.Env):
    def __init__(self, states: int = 0, actions: int = 2) -> None:
        self.observation_space = Discrete(states) if states else Box(0, 255, (4, 84, 84), np.uint8)
        self.action_space, self.mask = Discrete(actions), np.ones(actions, bool)
        self.seen = 0 if states else np.ones((4, 84, 84), np.uint8)

    def action_masks(self):
        return self.mask

    def reset(self, seed=None, options=None):
        return self.seen, {}

    def step(self, action):
        return self.seen, 1.0, False, False, {}


def measure(command: str) -> None:
    checks = []

    def note(frame, event, _):
        if event == "call" and frame.f_code is memory.require_memory.__code__:
            checks.append((frame.f_locals["what"], sum(frame.f_locals["needs"].values())))

    gymnasium.register("Blank-v0", Blank, max_episode_steps=100)
    baseline = psutil.Process().memory_info().rss
    sys.setprofile(note)
    assert rlkit(command.split()) == 0
    sys.setprofile(None)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - baseline
    # The model's check has room for the optimiser's three copies, which have a check of their own.
    taken = sum(size / 4 if what == "the model" else size for what, size in checks if is_kept(what))
    passing = max((size for what, size in checks if what == "a gradient step"), default=0)
    print(json.dumps([(taken + passing) / 2**20, peak / 2**20]))


def is_kept(what: str) -> bool:
    return what != "a gradient step" and not LOOKING_AHEAD.match(what)


def main(cases: tuple[str, ...] = tuple(CASES), inside: str | None = None) -> None:
    """Print a Markdown table. The peak is over the memory that importing rlkit takes."""
    if inside:
        return measure(CASES[inside])
    print("| Case | Counted, MiB | Peak, MiB | 1.25 x counted + 50 |\n|---|---|---|---|")
    for name in cases:
        with tempfile.TemporaryDirectory() as folder:
            output = subprocess.check_output([sys.executable, __file__, "--inside", name], cwd=folder)
        counted, peak = json.loads(output.splitlines()[-1])
        print(f"| {name} | {counted:,.0f} | {peak:,.0f} | {1.25 * counted + 50:,.0f} |", flush=True)
    return None


if __name__ == "__main__":
    tyro.cli(main)
