"""A MaskablePPO program, as written for sb3-contrib. port.py is the same program in rlkit."""

import numpy as np
from dispatch import Dispatch
from sb3_contrib import MaskablePPO
from sb3_contrib.common.maskable.callbacks import MaskableEvalCallback
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

STEPS = 100_000


class JobExtractor(BaseFeaturesExtractor):
    def __init__(self, observation_space, width=16):
        n_jobs, n_features = observation_space.shape
        super().__init__(observation_space, n_jobs * width)
        self.layers = nn.Sequential(nn.Linear(n_features, width), nn.GELU(), nn.Flatten())

    def forward(self, observations):
        return self.layers(observations)


class Tighten(BaseCallback):
    """Logs the share of late jobs, and tightens the deadlines as training goes on."""

    def _on_rollout_start(self):
        self.late = []

    def _on_step(self):
        self.late += [info["late"] for info in self.locals["infos"]]
        return True

    def _on_rollout_end(self):
        slack = max(20.0, 30 - 20 * self.num_timesteps / STEPS)
        self.training_env.env_method("set_wrapper_attr", "slack", slack)
        self.logger.record("late_share", np.mean(self.late))


def main():
    model = MaskablePPO(
        "MlpPolicy",
        make_vec_env(Dispatch, n_envs=8),
        n_steps=128,
        batch_size=256,
        n_epochs=4,
        gamma=1.0,
        learning_rate=lambda progress_remaining: 1e-4 + 2e-3 * progress_remaining,
        policy_kwargs={
            "features_extractor_class": JobExtractor,
            "net_arch": {"pi": [64], "vf": [128, 128]},
            "activation_fn": nn.ReLU,
        },
        seed=0,
        verbose=1,
    )
    eval_env = make_vec_env(Dispatch, env_kwargs={"slack": 20.0})
    evaluation = MaskableEvalCallback(
        eval_env, eval_freq=20_000 // 8, n_eval_episodes=200, best_model_save_path="runs/dispatch-sb3"
    )
    model.learn(STEPS, callback=[Tighten(), evaluation])

    best = MaskablePPO.load("runs/dispatch-sb3/best_model")
    envs = [Dispatch(20.0) for _ in range(1000)]
    observations = np.stack([env.reset(seed=i)[0] for i, env in enumerate(envs)])
    masks = np.stack([env.action_masks() for env in envs])
    actions, _ = best.predict(observations, action_masks=masks, deterministic=True)
    print("The first job in each of 1,000 shops:", actions[:10], "...")


if __name__ == "__main__":
    main()
