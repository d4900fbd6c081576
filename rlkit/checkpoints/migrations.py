"""Upgrading a checkpoint from an older format to the current one, in memory. Its files are not changed."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from rlkit.adapters import EnvSettings, EnvSource, EnvSpec, spaces
from rlkit.adapters.registry import is_atari
from rlkit.algos.reward_statistics import ReturnRange, RewardScale, RewardSize
from rlkit.config.run import RunConfig
from rlkit.errors import UsageError
from rlkit.key_values import split_key_values
from rlkit.models.inputs import ImageInput, NormalizedInput, input_for


def migrate(meta: dict[str, Any], state: dict[str, Any]) -> None:
    if meta["format_version"] < 2:
        _from_format_1(meta, state)
    if meta["format_version"] < 3:
        _from_format_2(meta, state)
    if "value_units" not in meta:
        meta["value_units"] = _value_units(meta["config"], state.get("algo"))


def _value_units(config: Mapping[str, Any], algo: Mapping[str, Any] | None) -> dict[str, object] | None:
    """Works out from the algo's state what later checkpoints record. Cloning left no trace of it."""
    if algo is None:
        return None
    settings, scale = config["algo"] | algo.get("settings", {}), 1.0
    if settings.get("normalize_rewards") and "reward_scale" in algo:
        (returns := RewardScale(settings["gamma"])).load_state_dict(algo["reward_scale"])
        scale = float(returns.scale)
    elif settings.get("normalize_rewards") and "reward_size" in algo:
        (rewards := RewardSize()).load_state_dict(algo["reward_size"])
        scale = rewards.mean
    return {"scale": scale, "is_rescaled": settings.get("value_rescaling", False)}


def _from_format_1(meta: dict[str, Any], state: dict[str, Any]) -> None:
    """Format 1 recorded no classes, and a categorical agent's atoms were fixed."""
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
    """Format 2 keys each optimiser by its loss, and the critics' moments by the agent's parameter names."""
    if "adam" not in algo:  # a custom algo with its own state layout
        return
    adam, algo["capture"] = algo.pop("adam"), {}
    if agent_kind != "actor-q":
        algo["optimizers"] = {"loss": adam if agent_kind == "actor-critic" else adam["q"]}
        return
    # Format 1 numbered the critic optimiser's modules: the features, any encoder, and then each critic.
    has_encoder = any(name.startswith("encoder.") for name in algo["target"])
    owners, critics = ["features", *["encoder"] * has_encoder, "critics.0", "critics.1"], {}
    for key, tensor in adam["critic"].items():
        critics[re.sub(r"(?<=\.)\d+", lambda number: owners[int(number[0])], key, count=1)] = tensor
    algo["optimizers"] = {"critic_loss": critics, "actor_loss": adam["policy"]}
    algo |= {"tuner": adam["temperature"]} if "temperature" in adam else {}


def _from_format_2(meta: dict[str, Any], state: dict[str, Any]) -> None:
    """Format 2 flattened grids, and trusted the env's scale for pixels, replayed rewards and actions."""
    meta["agent"]["grid_cnn"], spec = False, EnvSpec.from_json(meta["spec"])
    algo = state.get("algo", {})
    for weights in (state["agent"], algo.get("target", {})):
        _add_weights(weights, spec, meta["agent"], meta["agent_kind"])
    if "optimizers" not in algo:  # only weights, or a custom algo with its own state layout
        return
    algo |= {"settings": meta["config"]["algo"] | {"scale_actions": False}, "action_range": None}
    if "replay" in algo:
        algo["settings"]["normalize_rewards"] = False
        algo |= {"reward_size": RewardSize().state_dict(), "first_step": 0}


def _add_weights(
    weights: dict[str, torch.Tensor], spec: EnvSpec, settings: Mapping[str, Any], kind: str
) -> None:
    """Add the weights that format 3 introduced, with values that leave the outputs unchanged."""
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
    """Adjusts the settings from config.toml, so that an older run keeps its task and its layers."""
    if meta["format_version"] < 3:
        run = replace(run, agent=replace(run.agent, grid_cnn=False))
    if meta["format_version"] > 1 or not run.env:
        return run
    run = replace(run, env_args=_env_args_as_trained(vars(run), run.env_args))
    if not run.masks or EnvSpec.from_json(meta["spec"]).masks:
        return run
    # The run was trained without masks, so turn masks off if the env is found to have them.
    assert run.env
    source = EnvSource(run.env, EnvSettings(run.env_args, run.preprocess, run.vectorized))
    try:
        return replace(run, masks=not source.probe().mask_source)
    except UsageError:
        return replace(run, masks=False)


def _env_args_as_trained(config: Mapping[str, Any], env_args: Mapping[str, object]) -> dict[str, object]:
    """In format 1, ALE's vector env fired on reset, and the atari preprocessing ignored `frameskip`."""
    args = dict(env_args)
    if config.get("preprocess") == "atari":
        args.pop("frameskip", None)
    if config["vectorized"] and is_atari(config["env"]):
        args.setdefault("use_fire_reset", True)
    return args
