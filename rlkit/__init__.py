"""Fast, small reinforcement learning in PyTorch, with action masks throughout."""

import os
import sys

# `python -m rlkit` has put the current folder first, where a stray file would pass for a library.
if (
    sys.argv[:1] == ["-m"]
    and sys.orig_argv[-len(sys.argv)] in ("rlkit", "-mrlkit")
    and sys.path[:1] == [os.getcwd()]
):
    del sys.path[0]

from rlkit.adapters import EnvSpec
from rlkit.agents import ActorCriticAgent, ActorQAgent, QAgent
from rlkit.algos import A2C, DDPG, DQN, PPO, R2D1, SAC, TD3, Algo, AlgoSettings, Linear, Minibatch, Rollout
from rlkit.buffers import Batch, Episode, Tree, allocate
from rlkit.distributed import join_ranks
from rlkit.distributions import Distribution
from rlkit.errors import (
    EnvError,
    NonFiniteError,
    NotEnoughMemoryError,
    PolicyError,
    RlkitError,
    UsageError,
    WorkerError,
)
from rlkit.evaluation import Case, Evaluation, Policy, arena, compare, evaluate, export_onnx
from rlkit.experiments.cloning import clone
from rlkit.experiments.demonstrations import Demonstrations, record
from rlkit.experiments.plots import plot
from rlkit.runners import (
    Checkpointer,
    CsvLogger,
    Curriculum,
    Evaluator,
    League,
    MlflowLogger,
    ProgressBar,
    RunFolder,
    Runner,
    Stopper,
    TensorBoardLogger,
    Tracker,
    WandbLogger,
    load_policy,
    load_weights,
    train,
)
from rlkit.samplers import AsyncSampler, CpuSampler, DeviceSampler, GpuSampler, RaySampler, SerialSampler
from rlkit.version import __version__
from rlkit.workers.ray_start import start_ray

__all__ = [
    "A2C",
    "DDPG",
    "DQN",
    "PPO",
    "R2D1",
    "SAC",
    "TD3",
    "ActorCriticAgent",
    "ActorQAgent",
    "Algo",
    "AlgoSettings",
    "AsyncSampler",
    "Batch",
    "Case",
    "Checkpointer",
    "CpuSampler",
    "CsvLogger",
    "Curriculum",
    "Demonstrations",
    "DeviceSampler",
    "Distribution",
    "EnvError",
    "EnvSpec",
    "Episode",
    "Evaluation",
    "Evaluator",
    "GpuSampler",
    "League",
    "Linear",
    "Minibatch",
    "MlflowLogger",
    "NonFiniteError",
    "NotEnoughMemoryError",
    "Policy",
    "PolicyError",
    "ProgressBar",
    "QAgent",
    "RaySampler",
    "RlkitError",
    "Rollout",
    "RunFolder",
    "Runner",
    "SerialSampler",
    "Stopper",
    "TensorBoardLogger",
    "Tracker",
    "Tree",
    "UsageError",
    "WandbLogger",
    "WorkerError",
    "__version__",
    "allocate",
    "arena",
    "clone",
    "compare",
    "evaluate",
    "export_onnx",
    "join_ranks",
    "load_policy",
    "load_weights",
    "plot",
    "record",
    "start_ray",
    "train",
]
