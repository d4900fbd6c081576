"""`rlkit compare`."""

import json
import re
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from rlkit.checkpoints.players import load_player
from rlkit.cli import env_choice, flags
from rlkit.cli.tables import print_table
from rlkit.errors import UsageError
from rlkit.evaluation import compare
from rlkit.evaluation.episodes import OnStep
from rlkit.evaluation.evaluation import cases_for
from rlkit.experiments import results
from rlkit.settings import Flag


@dataclass(frozen=True)
class CompareFlags(env_choice.MatchFlags):
    """Play several policies on the same episodes, and give their paired differences."""

    policies: Annotated[tuple[str, ...], Flag.POSITIONAL]
    """Each is a run or checkpoint, a function as module:function, or the word random."""
    episodes: int | None = None
    """How many episodes. Default: 100, or those of the manifest."""
    manifest: Path | None = None
    """A JSON list of episodes, each {"seed": ..., "options": ...}, such as an earlier comparison wrote."""
    out: Path | None = None
    """A folder for results.json, aggregate.csv and manifest.json."""
    record_steps: Annotated[bool, Flag.ON_ONLY] = False
    """Also write each policy's steps there, as JSON Lines. The episodes then run in this process."""
    info_keys: tuple[str, ...] = ()
    """Keys of an episode's last info to compare too. success and is_success need no naming."""
    n_envs: int | None = None
    """Envs that a trained policy plays side by side. Default: up to 64, as it pays."""
    workers: int = 0
    """Processes to share the episodes."""
    mask_key: str | None = None
    """The mask's key, for functions and random. Default: that of the runs."""


def main(args: Sequence[str]) -> None:
    settings = flags.parse(CompareFlags, args, "compare")
    if not settings.policies or len(set(settings.policies)) < len(settings.policies):
        raise UsageError("Name each policy once, as in: rlkit compare runs/a runs/b random")
    if settings.manifest and settings.episodes is not None:
        raise UsageError("A manifest lists the episodes. Leave out --episodes.")
    if settings.record_steps and not settings.out:
        raise UsageError("--record-steps needs a folder, given with --out.")
    # Resolve the paths first, because importing a policy or an env may change the working folder.
    out, manifest = (path and path.absolute() for path in (settings.out, settings.manifest))
    cases = (
        results.read_manifest(settings.manifest)
        if settings.manifest
        else cases_for(
            100 if settings.episodes is None else settings.episodes, settings.seed, len(settings.policies)
        )
    )
    loaded = {name: load_player(name, settings.trust_code) for name in settings.policies}
    configs = [config for _, config in loaded.values() if config] or [{}]
    options = settings.shared_options(configs)
    if out:
        results.prepare_folder(out, manifest)

    with ExitStack() as stack:

        def recorder(name: str) -> OnStep:
            assert out
            safe_name = re.sub(r"[^\w-]+", "-", name).strip("-")[-80:]
            path = out / f"steps-{settings.policies.index(name) + 1}-{safe_name}.jsonl"
            file = stack.enter_context(path.open("w", encoding="utf-8"))
            return lambda _, step: file.write(results.json_line(_without_repeats(step)))

        comparison = compare(
            {name: policy for name, (policy, _) in loaded.items()},
            episodes=cases,
            info_keys=settings.info_keys,
            on_step=recorder if settings.record_steps else None,
            workers=settings.workers,
            step_limit=settings.step_limit,
            n_envs=settings.n_envs,
            mask_key=settings.mask_key or configs[0].get("mask_key"),
            **options | settings.game_options(*configs),
        )
    if out:
        conditions = {key: options[key] for key in ("env", "env_args", "preprocess", "stochastic")}
        conditions |= {key: name for key, name in settings.game_names(*configs).items() if name}
        results.write_comparison(out, json.loads(results.json_line(conditions)) | comparison, cases)
    _show(comparison)


def _without_repeats(step: dict[str, object]) -> dict[str, object]:
    """The next line holds the next observation and mask, so only an episode's last line keeps them."""
    is_last = step["terminated"] or step["truncated"]
    return {key: value for key, value in step.items() if is_last or not key.startswith("next_")}


def _show(comparison: dict[str, Any]) -> None:
    print_table(results.aggregate(comparison), f"{comparison['episodes']} episodes")
    for pair in comparison["differences"]:
        interval = "" if pair["low"] is None else f" (95% interval {pair['low']:+.4g} to {pair['high']:+.4g})"
        print(f"{pair['first']} - {pair['second']}, {pair['metric']}: {pair['mean']:+.4g}{interval}")
