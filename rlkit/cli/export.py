"""`rlkit export`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from rlkit.cli import flags
from rlkit.evaluation import export_onnx
from rlkit.runners import load_policy
from rlkit.settings import Flag, Settings
from rlkit.system import files


@dataclass(frozen=True)
class ExportFlags(Settings):
    """Write a greedy policy as ONNX, with its normaliser and mask, checked against onnxruntime."""

    run: Annotated[Path, Flag.POSITIONAL]
    """A run folder for its latest checkpoint, RUN/best, one checkpoint, or a saved policy."""
    out: Path = Path("policy.onnx")
    """The file to write."""
    outputs: tuple[str, ...] | None = None
    """Some of action, next_state, probabilities and value. Default: all that the policy's inputs give."""
    trust_code: Annotated[bool, Flag.ON_ONLY] = False
    """Let a run that you did not train here import the code that it names."""


def main(args: Sequence[str]) -> None:
    settings = flags.parse(ExportFlags, args, "export")
    policy = load_policy(settings.run, trust_code=settings.trust_code)
    arrays = export_onnx(policy, files.output_path(settings.out, ".onnx"), outputs=settings.outputs)
    print(f"Wrote {settings.out}: {', '.join(f'{name} {kind}' for name, kind in arrays.items())}")
