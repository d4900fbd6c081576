"""The stock training loop, and the public parts that it is made of."""

from rlkit.runners.checkpoints import load_policy
from rlkit.runners.loggers import CsvLogger, Logger, ProgressBar
from rlkit.runners.run_folder import RunFolder
from rlkit.runners.runner import Runner
from rlkit.runners.stopping import Stopper
from rlkit.runners.tracker import Tracker

__all__ = ["CsvLogger", "Logger", "ProgressBar", "RunFolder", "Runner", "Stopper", "Tracker", "load_policy"]
