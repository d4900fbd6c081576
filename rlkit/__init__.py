"""Fast, small reinforcement learning in PyTorch, with action masks throughout."""

from rlkit.adapters import EnvSpec
from rlkit.agents import ActorCriticAgent, ActorQAgent, QAgent
from rlkit.algos import A2C, DDPG, DQN, PPO, R2D1, SAC, TD3, Linear
from rlkit.buffers import Batch, Episode, Tree, allocate
from rlkit.errors import EnvError, NonFiniteError, NotEnoughMemoryError, RlkitError, UsageError, WorkerError
from rlkit.evaluation import Case, Evaluation, Policy, compare, evaluate, export_onnx
from rlkit.runners import (
    Checkpointer,
    CsvLogger,
    Evaluator,
    ProgressBar,
    RunFolder,
    Runner,
    Stopper,
    TensorBoardLogger,
    Tracker,
    load_policy,
    load_weights,
    train,
)
from rlkit.samplers import AsyncSampler, CpuSampler, GpuSampler, SerialSampler
from rlkit.version import __version__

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
    "AsyncSampler",
    "Batch",
    "Case",
    "Checkpointer",
    "CpuSampler",
    "CsvLogger",
    "EnvError",
    "EnvSpec",
    "Episode",
    "Evaluation",
    "Evaluator",
    "GpuSampler",
    "Linear",
    "NonFiniteError",
    "NotEnoughMemoryError",
    "Policy",
    "ProgressBar",
    "QAgent",
    "RlkitError",
    "RunFolder",
    "Runner",
    "SerialSampler",
    "Stopper",
    "TensorBoardLogger",
    "Tracker",
    "Tree",
    "UsageError",
    "WorkerError",
    "__version__",
    "allocate",
    "compare",
    "evaluate",
    "export_onnx",
    "load_policy",
    "load_weights",
    "train",
]
