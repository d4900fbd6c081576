"""A run of format 1 goes on with the task that it had."""

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Dict, MultiBinary

from rlkit.adapters import EnvSource
from rlkit.checkpoints.migrations import as_trained
from rlkit.config.tables import resolve


def with_a_mask_in_the_observation(key):
    def make():
        env = gymnasium.make("CartPole-v1")
        space = Dict({"obs": env.observation_space, key: MultiBinary(2)})
        return gymnasium.wrappers.TransformObservation(
            env, lambda obs: {"obs": obs, key: np.array([1, 0], np.int8)}, space
        )

    return make


def migrated(trained_on, version=1, **settings):
    spec = EnvSource(trained_on).probe().to_json()
    del spec["version"]
    return as_trained(resolve({"algorithm": "ppo"}, settings)[1], {"format_version": version, "spec": spec})


@pytest.mark.parametrize("key", ["mask", "action_masks"])
def test_what_was_no_mask_then_is_none_now(key, monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("Keyed-v0", with_a_mask_in_the_observation(key))
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    assert not migrated("CartPole-v1", env=spec.id).masks
    assert migrated("CartPole-v1", 2, env=spec.id).masks


@pytest.mark.parametrize("env", ["CartPole-v1", "Taxi-v4"])
def test_masks_stay_on_where_nothing_has_changed(env):
    assert migrated(env, env=env).masks


@pytest.mark.parametrize(
    ("settings", "env_args"),
    [
        ({"vectorized": True}, {"use_fire_reset": True}),
        ({"vectorized": True, "env_args": ["use_fire_reset=False"]}, {"use_fire_reset": False}),
        ({"preprocess": "atari", "env_args": ["frameskip=2", "mode=1"]}, {"mode": 1}),
        ({"env_args": ["frameskip=2"]}, {"frameskip": 2}),
    ],
)
def test_an_atari_game_stays_the_same_task(settings, env_args):
    assert migrated("CartPole-v1", env="ALE/Pong-v5", masks=False, **settings).env_args == env_args
