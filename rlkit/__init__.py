"""Fast, small reinforcement learning in PyTorch, with action masks throughout."""

from rlkit.adapters import EnvSpec
from rlkit.agents import ActorCriticAgent
from rlkit.algos import PPO, Linear
from rlkit.buffers import Batch, Episode, Tree, allocate
from rlkit.errors import EnvError, NonFiniteError, NotEnoughMemoryError, RlkitError, UsageError, WorkerError
from rlkit.evaluation import Evaluation, Policy, evaluate
from rlkit.runners import CsvLogger, ProgressBar, RunFolder, Runner, Stopper, Tracker, load_policy
from rlkit.samplers import AsyncSampler, CpuSampler, GpuSampler, SerialSampler

__version__ = "0.1.0"

__all__ = [
    "PPO",
    "ActorCriticAgent",
    "AsyncSampler",
    "Batch",
    "CpuSampler",
    "CsvLogger",
    "EnvError",
    "EnvSpec",
    "Episode",
    "Evaluation",
    "GpuSampler",
    "Linear",
    "NonFiniteError",
    "NotEnoughMemoryError",
    "Policy",
    "ProgressBar",
    "RlkitError",
    "RunFolder",
    "Runner",
    "SerialSampler",
    "Stopper",
    "Tracker",
    "Tree",
    "UsageError",
    "WorkerError",
    "allocate",
    "evaluate",
    "load_policy",
]
