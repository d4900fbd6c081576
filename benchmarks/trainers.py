"""Running each library under a `Clock`."""

import os
import statistics
import tempfile
from contextlib import suppress

from timing import Clock

FOREVER = 10**9


def mode_options(mode: str) -> tuple[type, dict, dict]:
    """The sampler's class, its options and the agent's, from words such as "async workers=2 bfloat16"."""
    from rlkit.samplers import SAMPLERS

    kind, *words = mode.split()
    pairs = (word.partition("=") for word in words)
    options = {name: int(value) if value else True for name, _, value in pairs}
    return (
        SAMPLERS[kind],
        {name: options.pop(name) for name in ("workers", "overlap") if name in options},
        options,
    )


def train_rlkit(clock: Clock, sampler, algo, is_ready=None, **options) -> dict:
    """With the default checks and logging. The warm-up lasts until capture has begun, if it ever will."""
    from rlkit import Runner

    agent = algo.agent

    def has_begun() -> bool:
        stays_eager = algo.settings.compile is False or not agent.gains_from_capture
        return algo.updates > 0 and (agent.is_captured or stays_eager)

    def is_done(row) -> bool:
        stop = clock.tick(row["steps"], row["return_mean"])
        if (is_ready or has_begun)():
            clock.ready()
        return stop

    with tempfile.TemporaryDirectory() as folder:
        return Runner(sampler, agent, algo, folder, **options).train(until=is_done)


class _Stop(Exception):
    pass


def train_sb3(clock: Clock, kind: type, policy: str, env, **settings) -> None:
    """For any algorithm with Stable-Baselines3's interface."""

    class Timed(kind):
        def train(self, *args, **kwargs) -> None:
            super().train(*args, **kwargs)
            returns = [episode["r"] for episode in self.ep_info_buffer] or [float("nan")]
            if clock.tick(self.num_timesteps, statistics.fmean(returns)):
                raise _Stop

    model = Timed(policy, env, device="cpu", **settings)
    clock.ready()
    with suppress(_Stop):
        model.learn(FOREVER)
    model.env.close()


def thread_counts() -> list[int]:
    """Those to try for a peer."""
    from rlkit.system.resources import usable_cores

    return sorted({1, usable_cores()})


def keep_jax_on_the_cpu() -> None:
    """Call it before JAX is imported. Its TPU runtime would ask the cloud's metadata server."""
    os.environ["JAX_PLATFORMS"] = "cpu"
