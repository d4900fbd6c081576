"""Paired evaluation: several policies on the same episodes."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from typing import Any

from rlkit.adapters.source import EnvLike, preprocessing_of
from rlkit.errors import RlkitError, UsageError
from rlkit.evaluation import metrics
from rlkit.evaluation.env_pool import EnvCache
from rlkit.evaluation.episodes import Case, OnStep
from rlkit.evaluation.evaluation import Evaluation, cases_for, evaluate
from rlkit.evaluation.players import AnyPolicy, spec_of
from rlkit.evaluation.step_limits import CutWarning

# With fewer episodes, a bootstrap interval is far too narrow.
_MIN_BOOTSTRAP_EPISODES = 5


def compare(
    policies: Mapping[str, AnyPolicy],
    env: EnvLike,
    episodes: int | Sequence[Case] = 100,
    *,
    seed: int = 0,
    info_keys: Sequence[str] = (),
    on_step: Callable[[str], OnStep] | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Returns statistics for each named policy and paired differences for each pair, as plain data.

    `on_step` takes a policy's name and returns its step callback. `options` are passed to `evaluate`.
    """
    cases = cases_for(episodes, seed, len(policies))
    # All policies share one step limit, so that the returns of cut episodes are comparable.
    longest = max((getattr(policy, "longest_episode", None) or 0 for policy in policies.values()), default=0)
    warning = None if options.get("step_limit") else CutWarning()
    options = {"longest_episode": longest or None, "on_cut": warning} | options
    # If the trained policies agree on the preprocessing, functions and random play get it too.
    wrappers = {
        preprocessing_of(spec, options.get("preprocess")) for spec in map(spec_of, policies.values()) if spec
    }
    options |= {"preprocess": wrappers.pop() or "none"} if len(wrappers) == 1 else {}
    seats = {spec.game.own_seats for spec in map(spec_of, policies.values()) if spec and spec.game}
    if seats and options.get("seats") is None:
        if len(seats) > 1:
            raise UsageError("These policies trained for different seats. Choose some, with seats (--seats).")
        options["seats"] = seats.pop()
    results = {}
    with closing(EnvCache()) as cache:
        for name, policy in policies.items():
            try:
                results[name] = evaluate(
                    policy, env, cases, on_step=on_step(name) if on_step else None, kept=cache, **options
                )
            except RlkitError as error:
                error.args = (f"With the policy {name}: {error}",)
                raise
    seen_keys = {key for result in results.values() for info in result.infos for key in info}
    success_key = next((key for key in metrics.SUCCESS_KEYS if key in seen_keys), None)
    series = {name: {"return": result.returns} for name, result in results.items()}
    if success_key:
        _add_metric(series, results, "success", success_key)
    metrics.warn_of_unseen(info_keys, seen_keys)
    for key in info_keys:
        if key != "success" or not success_key:  # do not overwrite the success series added above
            _add_metric(series, results, metrics.label(key), key)
    return {
        "episodes": len(cases),
        "seeds": [case.seed for case in cases],
        "policies": {name: _policy_stats(results[name], series[name]) for name in results},
        "differences": [
            difference
            for first, second in itertools.combinations(series, 2)
            for metric in series[first]
            if (difference := _difference(first, second, metric, series))
        ],
    }


def _add_metric(
    series: dict[str, dict[str, list[float]]], results: Mapping[str, Evaluation], label: str, key: str
) -> None:
    # Pool all policies' infos, so that a flag that one policy never sets is 0 for it rather than NaN.
    values = iter(metrics.values_of(key, (info for result in results.values() for info in result.infos)))
    for name, result in results.items():
        series[name][label] = list(itertools.islice(values, len(result.infos)))


def _policy_stats(result: Evaluation, series: Mapping[str, list[float]]) -> dict[str, object]:
    means = {
        f"{key}_mean": metrics.mean(values)
        for key, values in series.items()
        if key not in ("return", "success")
    }
    return {
        "return_mean": result.return_mean,
        "return_std": result.return_std,
        "return_iqm": metrics.interquartile_mean(result.returns),
        "success_rate": metrics.mean(series["success"]) if "success" in series else None,
        "length_mean": metrics.mean(result.lengths),
        "cut_episodes": result.cut_episodes,
        **{key: None if math.isnan(value) else value for key, value in means.items()},
        **result.results,
        "returns": result.returns,
    }


def _difference(
    first: str, second: str, metric: str, series: Mapping[str, Mapping[str, list[float]]]
) -> dict[str, object] | None:
    """Statistics of `first` minus `second`, over the episodes in which both have the metric."""
    pairs = zip(series[first][metric], series[second][metric], strict=True)
    differences = [a - b for a, b in pairs if not math.isnan(a - b)]
    if not differences:
        return None
    low, high = (
        metrics.bootstrap_interval(differences)
        if len(differences) >= _MIN_BOOTSTRAP_EPISODES
        else (None, None)
    )
    stats = {"mean": metrics.mean(differences), "low": low, "high": high, "episodes": len(differences)}
    return {"first": first, "second": second, "metric": metric, **stats}
