"""A sampler's buffers in host memory: what they hold, and the batch that is read from one."""

from collections.abc import Mapping, Sequence

import numpy as np

from rlkit.adapters import EnvSpec
from rlkit.buffers import Batch, Tree, allocate, leaves
from rlkit.samplers.collector import Report

# Memory for what an algo computes per step: values, advantages, targets, log-probabilities and indices.
_LEARNER_BYTES_PER_STEP = 64


def allocate_buffers(
    spec: EnvSpec, step: Mapping[str, object], horizon: int, n_envs: int, n_buffers: int, shared: bool
) -> list[Tree]:
    """Returns buffers of steps like `step`, after checking that there is room to learn from them too."""
    n_rows = horizon * spec.n_own_seats
    reserve = {"(the algo's working arrays)": _LEARNER_BYTES_PER_STEP * n_rows * n_envs}
    if spec.game:
        step_bytes = sum(np.asarray(leaf).nbytes for leaf in leaves(Tree(step)))
        reserve["(the turns, sorted by seat)"] = step_bytes * (n_rows + 3 * len(spec.game.seats)) * n_envs
    tree = allocate(
        {f"buffer {i + 1}": step for i in range(n_buffers)} if n_buffers > 1 else step,
        (n_rows + 1, n_envs),
        shared=shared,
        reserve=reserve,
        describe=lambda shape: f"n_envs={shape[1]}, horizon={(shape[0] - 1) // spec.n_own_seats}",
    )
    return [tree[name] for name in tree] if n_buffers > 1 else [tree]


def batch_in(buffer: Tree, reports: Sequence[Report], waiting: float) -> Batch:
    """Returns views of a filled buffer, with what its collectors have reported."""
    fields = dict(buffer.items())
    episodes = [episode for report in reports for episode in report.episodes]
    states = sorted(item for report in reports for item in report.states.items())
    if "info" in fields:
        fields["info"][~fields["valid"]] = 0
    return Batch(
        observation=fields.pop("observation"),
        mask=fields.pop("mask", None),
        first=fields.pop("first"),
        state=np.concatenate([state for _, state in states]) if states else None,
        episodes=sorted(episodes, key=lambda episode: (episode.row, episode.env)),
        failures=[failure for report in reports for failure in report.failures],
        seconds={
            "env": max(report.env_seconds for report in reports),
            "inference": max(report.inference_seconds for report in reports),
            "waiting": waiting,
        },
        **{name: field[:-1] for name, field in fields.items()},
    )
