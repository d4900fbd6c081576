"""Bringing a checkpoint of an earlier format up to the present one, in memory. Its files stay as they are."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from rlkit.adapters import EnvSettings, EnvSource, EnvSpec, spaces
from rlkit.adapters.registry import is_atari
from rlkit.algos.reward_statistics import ReturnRange, RewardSize
from rlkit.config.run import RunConfig
from rlkit.errors import UsageError
from rlkit.key_values import split_key_values
from rlkit.models.inputs import ImageInput, NormalizedInput, input_for


def migrate(meta: dict[str, Any], state: dict[str, Any]) -> None:
    if meta["format_version"] < 2:
        _from_format_1(meta, state)
    if meta["format_version"] < 3:
        _from_format_2(meta, state)


def _from_format_1(meta: dict[str, Any], state: dict[str, Any]) -> None:
    """It recorded no classes, and a categorical agent's atoms never moved."""
    meta |= {"agent_class": None, "agent_arguments": None, "preprocess": None}
    if "env_args" in (config := meta["config"]):
        env_args = _env_args_as_trained(config, split_key_values(config["env_args"]))
        config["env_args"] = [f"{key}={value}" for key, value in env_args.items()]
    settings, algo = meta["agent"], state.get("algo", {})
    settings.pop("cuda_graphs", None)
    if algo:
        _split_optimizers(algo, meta["agent_kind"])
    if meta["agent_kind"] == "q":
        algo["return_range"] = ReturnRange().state_dict()
    if settings.get("categorical"):
        low, high = settings["value_range"]
        for weights in (state["agent"], algo.get("target", {})):
            weights["support"] = torch.linspace(low, high, settings["atoms"], dtype=torch.float32)


def _split_optimizers(algo: dict[str, Any], agent_kind: str) -> None:
    """They now go by the loss that they descend, and the critics' moments by the agent's own names."""
    if "adam" not in algo:  # an algo of the user's, with a state of its own making
        return
    adam, algo["capture"] = algo.pop("adam"), {}
    if agent_kind != "actor-q":
        algo["optimizers"] = {"loss": adam if agent_kind == "actor-critic" else adam["q"]}
        return
    # The critics' were numbered: the features, any encoder, and then each critic.
    has_encoder = any(name.startswith("encoder.") for name in algo["target"])
    owners, critics = ["features", *["encoder"] * has_encoder, "critics.0", "critics.1"], {}
    for key, tensor in adam["critic"].items():
        critics[re.sub(r"(?<=\.)\d+", lambda number: owners[int(number[0])], key, count=1)] = tensor
    algo["optimizers"] = {"critic_loss": critics, "actor_loss": adam["policy"]}
    algo |= {"tuner": adam["temperature"]} if "temperature" in adam else {}


def _from_format_2(meta: dict[str, Any], state: dict[str, Any]) -> None:
    """It flattened grids, and took pixels, replayed rewards and actions' bounds at the env's word."""
    meta["agent"]["grid_cnn"], spec = False, EnvSpec.from_json(meta["spec"])
    algo = state.get("algo", {})
    for weights in (state["agent"], algo.get("target", {})):
        _add_weights(weights, spec, meta["agent"], meta["agent_kind"])
    if "optimizers" not in algo:  # weights alone, or an algo of the user's with a state of its own making
        return
    algo |= {"settings": meta["config"]["algo"] | {"scale_actions": False}, "action_range": None}
    if "replay" in algo:
        algo["settings"]["normalize_rewards"] = False
        algo |= {"reward_size": RewardSize().state_dict(), "first_step": 0}


def _add_weights(weights: dict[str, Any], spec: EnvSpec, settings: Mapping[str, Any], kind: str) -> None:
    """Those that format 3 added, with values that change nothing."""
    for i, space in enumerate(spaces.leaf_spaces(spec.observation_space)):
        if (scale := weights.pop(f"inputs.{i}.scale", None)) is not None:
            weights |= ImageInput(space, 1 / float(scale), True).state_dict(prefix=f"inputs.{i}.")  # type: ignore[arg-type]
        elif kind == "q" and f"inputs.{i}.mean" in weights and not input_for(space).is_image:
            weights[f"inputs.{i}.inverse_bound"] = torch.zeros_like(weights[f"inputs.{i}.mean"])
    n_real = sum(math.prod(box.shape) for box in spaces.boxes(spec.action_space))
    n_real = n_real * settings.get("previous_action", False) + settings.get("previous_reward", False)
    if n_real and weights:
        weights |= NormalizedInput((n_real,)).state_dict(prefix="features.memory.previous.normalizer.")


def as_trained(run: RunConfig, meta: Mapping[str, Any]) -> RunConfig:
    """The settings of config.toml, changed so that an older run keeps its task and its layers."""
    if meta["format_version"] < 3:
        run = replace(run, agent=replace(run.agent, grid_cnn=False))
    if meta["format_version"] > 1 or not run.env:
        return run
    run = replace(run, env_args=_env_args_as_trained(vars(run), run.env_args))
    if not run.masks or EnvSpec.from_json(meta["spec"]).masks:
        return run
    # It found no masks. Whatever is taken for one now, the weights were not trained with it.
    assert run.env
    source = EnvSource(run.env, EnvSettings(run.env_args, run.preprocess, run.vectorized))
    try:
        return replace(run, masks=not source.probe().mask_source)
    except UsageError:
        return replace(run, masks=False)


def _env_args_as_trained(config: Mapping[str, Any], env_args: Mapping[str, object]) -> dict[str, object]:
    """ALE's vector env fired on reset, and the atari preprocessing ignored a frameskip."""
    given = dict(env_args)
    if config.get("preprocess") == "atari":
        given.pop("frameskip", None)
    if config["vectorized"] and is_atari(config["env"]):
        given.setdefault("use_fire_reset", True)
    return given
