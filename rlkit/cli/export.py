"""`rlkit export`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import tyro

from rlkit.cli import flags
from rlkit.evaluation import export_onnx
from rlkit.runners import load_policy
from rlkit.system import files


@dataclass(frozen=True)
class ExportFlags:
    """Write a greedy policy as ONNX, with its normaliser and mask, checked against onnxruntime."""

    run: tyro.conf.Positional[Path]
    """A run folder for its latest checkpoint, RUN/best, or one checkpoint."""
    out: Path = Path("policy.onnx")
    """The file to write."""
    trust_code: tyro.conf.FlagCreatePairsOff[bool] = False
    """Let a run that you did not train here import the code that it names."""


def main(args: Sequence[str]) -> None:
    given = flags.parse(ExportFlags, args, "rlkit export")
    arrays = export_onnx(
        load_policy(given.run, trust_code=given.trust_code), files.output_path(given.out, ".onnx")
    )
    print(f"Wrote {given.out}: {', '.join(f'{name} {kind}' for name, kind in arrays.items())}")
