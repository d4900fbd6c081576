"""Running, evaluating and exporting a policy, without a sampler or an algo."""

from rlkit.evaluation.comparison import compare
from rlkit.evaluation.episodes import Case
from rlkit.evaluation.evaluation import Evaluation, evaluate
from rlkit.evaluation.export import export_onnx
from rlkit.evaluation.policy import Policy
from rlkit.evaluation.tournament import arena

__all__ = ["Case", "Evaluation", "Policy", "arena", "compare", "evaluate", "export_onnx"]
