"""Using and measuring a trained agent, with no sampler or algo."""

from rlkit.evaluation.episodes import Evaluation, evaluate
from rlkit.evaluation.policy import Policy

__all__ = ["Evaluation", "Policy", "evaluate"]
