"""A runner's settings on their way into config.toml, and back from it on resuming."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from rlkit import user_code
from rlkit.adapters.matches import SELF
from rlkit.adapters.registry import name_in_a_config
from rlkit.config import trust
from rlkit.config.run import EVAL_EPISODES, EVAL_GAMES, RunnerSettings
from rlkit.errors import UsageError
from rlkit.key_values import env_args_as_text
from rlkit.runners.self_play import with_opponents
from rlkit.samplers import Sampler

_EVALUATION_ENV = "eval_env", "eval_env_args"
_BATCHES_PER_EVALUATION, _MIN_STEPS_PER_EVALUATION = 10, 10_000
_DEVICE_GAME_FACTOR = 10


def resolved_settings(
    given: Mapping[str, Any], recorded: Mapping[str, Any], sampler: Sampler, n_ranks: int
) -> RunnerSettings:
    """Returns the `given` settings over those that a resumed run has `recorded`."""
    inherited = {
        key: value
        for key, value in still_applying(recorded, given).items()
        if key in RunnerSettings.declared() and key not in given
    }
    missing = [
        key
        for key in (*_EVALUATION_ENV, *trust.OPPONENT_KEYS)
        if key in recorded.get("python_only", ()) and key not in given
    ]
    # A run that came from elsewhere must not choose what is imported or connected to.
    missing += [key for key in inherited if key in trust.CODE_KEYS and trust.refusal(recorded, [key])]
    if missing:
        raise UsageError(
            f"This run was trained with {' and '.join(missing)}, which it cannot supply by itself. "
            f"Pass {missing[0]}= again, or {missing[0]}=None to go on without."
        )
    settings = with_opponents(RunnerSettings(**inherited, **given), sampler)
    settings.refuse_unused({key: why for key, why in settings.unused().items() if key in given})
    if (
        settings.eval_env or settings.eval_env_args or settings.eval_opponent
    ) and not settings.eval_every_steps:
        every = max(
            _MIN_STEPS_PER_EVALUATION, _BATCHES_PER_EVALUATION * sampler.n_envs * sampler.n_rows * n_ranks
        )
        # Games on tensors are evaluated one at a time, which is far slower than their training.
        every *= _DEVICE_GAME_FACTOR if sampler.mode == "device" and sampler.spec.game else 1
        settings = replace(settings, eval_every_steps=every)
    if settings.eval_episodes is None:
        is_contest = settings.eval_opponent not in (None, SELF)
        settings = replace(settings, eval_episodes=EVAL_GAMES if is_contest else EVAL_EPISODES)
    return settings


def still_applying(recorded: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `recorded` without its `eval_env_args`, if they were for another env than the one `given`."""
    is_replaced = "eval_env" in given and name_in_a_config(given["eval_env"]) != recorded.get("eval_env")
    return {key: value for key, value in recorded.items() if not (is_replaced and key == "eval_env_args")}


def config_entries(settings: RunnerSettings, *python_only: str) -> dict[str, object]:
    """`python_only` names further parts that no file can hold, so that `rlkit resume` cannot omit them."""
    texts = {
        "eval_env": name_in_a_config(settings.eval_env),
        "eval_env_args": env_args_as_text(settings.eval_env_args) or None,
    }
    texts |= {key: _opponent_name(getattr(settings, key)) for key in trust.OPPONENT_KEYS}
    unnamed = [key for key, text in texts.items() if getattr(settings, key) and text is None]
    return settings.as_dict() | texts | {"runner_python_only": [*python_only, *unnamed]}


def _opponent_name(opponent: object) -> str | None:
    if isinstance(opponent, str):
        return opponent
    return user_code.name_of(opponent) if callable(opponent) and user_code.is_importable(opponent) else None
