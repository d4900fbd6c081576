"""The standard training loop and its public building blocks."""

from rlkit.checkpoints.contents import load_policy, load_weights
from rlkit.runners.assembly import train
from rlkit.runners.checkpointer import Checkpointer
from rlkit.runners.curriculum import Curriculum
from rlkit.runners.evaluator import Evaluator
from rlkit.runners.league import League
from rlkit.runners.loggers import CsvLogger, Logger, ProgressBar, TensorBoardLogger
from rlkit.runners.mlflow_logger import MlflowLogger
from rlkit.runners.run_folder import RunFolder
from rlkit.runners.runner import Runner
from rlkit.runners.stopping import Stopper
from rlkit.runners.tracker import Tracker
from rlkit.runners.wandb_logger import WandbLogger

__all__ = [
    "Checkpointer",
    "CsvLogger",
    "Curriculum",
    "Evaluator",
    "League",
    "Logger",
    "MlflowLogger",
    "ProgressBar",
    "RunFolder",
    "Runner",
    "Stopper",
    "TensorBoardLogger",
    "Tracker",
    "WandbLogger",
    "load_policy",
    "load_weights",
    "train",
]
