"""Stable-Baselines3 with its default settings, on a task of the suite."""

import time

import gymnasium
import stable_baselines3
from gymnasium.wrappers import FilterObservation, FlattenObservation
from sb3_contrib import MaskablePPO
from stable_baselines3.common.callbacks import BaseCallback

from suite import STEPS, Run, Task, score


class MaskFromInfo(gymnasium.Wrapper):
    def reset(self, **options):
        observation, self.info = self.env.reset(**options)
        return observation, self.info

    def step(self, action):
        *result, self.info = self.env.step(action)
        return *result, self.info

    def action_masks(self):
        return self.info["action_mask"].astype(bool)


def make_env(env_id: str) -> gymnasium.Env:
    env = gymnasium.make(env_id)
    if "MiniGrid" in env_id:
        # It refuses the text. Unflattened, the grid's small numbers would be divided by 255.
        return FlattenObservation(FilterObservation(env, ["image", "direction"]))
    return MaskFromInfo(env) if "action_mask" in env.reset()[1] else env


class Episodes(BaseCallback):
    def __init__(self) -> None:
        super().__init__()
        self.seen, self.started = [], time.process_time()

    def _on_step(self) -> bool:
        if episode := self.locals["infos"][0].get("episode"):
            self.seen.append((self.num_timesteps, time.process_time() - self.started, float(episode["r"])))
        return True


def train(task: Task, seed: int) -> Run:
    episodes, env = Episodes(), make_env(task.env)
    has_masks = env.has_wrapper_attr("action_masks")
    kind = MaskablePPO if has_masks else getattr(stable_baselines3, task.algorithm.upper())
    policy = "MultiInputPolicy" if isinstance(env.observation_space, gymnasium.spaces.Dict) else "MlpPolicy"
    model = kind(policy, env, seed=seed, device="cpu").learn(STEPS[task.algorithm], episodes)
    seconds = time.process_time() - episodes.started

    def act(observation, _):
        masks = {"action_masks": env.get_wrapper_attr("action_masks")()} if has_masks else {}
        return model.predict(observation, deterministic=True, **masks)[0][()]

    return Run(score(env, act), episodes.seen, seconds)
