"""Stable-Baselines3 with its default settings, on a task of the suite."""

import time

import gymnasium
import stable_baselines3
import torch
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
        self.seen = []

    def _on_step(self) -> bool:
        if episode := self.locals["infos"][0].get("episode"):
            self.seen.append((self.num_timesteps, float(episode["r"])))
        return True


def make_model(task: Task, seed: int):
    torch.set_num_threads(1)  # its fastest, for networks this small
    env = make_env(task.env)
    kind = (
        MaskablePPO
        if env.has_wrapper_attr("action_masks")
        else getattr(stable_baselines3, task.algorithm.upper())
    )
    return kind("MlpPolicy", env, seed=seed, device="cpu"), env


def train(task: Task, seed: int) -> Run:
    (model, env), episodes = make_model(task, seed), Episodes()
    model.learn(STEPS[task.algorithm], episodes)

    def act(observation, _):
        masks = (
            {"action_masks": env.get_wrapper_attr("action_masks")()} if isinstance(model, MaskablePPO) else {}
        )
        return model.predict(observation, deterministic=True, **masks)[0][()]

    return Run(score(env, act), episodes.seen)


def seconds_for(task: Task, seed: int, steps: int) -> float:
    """From its rate over four batches, as it has nothing to compile. The first is left out."""
    model = make_model(task, seed)[0].learn(1)
    started = time.perf_counter()
    model.learn(4 * model.n_steps, reset_num_timesteps=False)
    return (time.perf_counter() - started) * steps / (4 * model.n_steps)
