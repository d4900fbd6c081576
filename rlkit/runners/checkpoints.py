"""Checkpoints: tensors in safetensors, all else in JSON. Reading one runs none of its content."""

import copy
import hashlib
import json
import os
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import gymnasium
import safetensors.torch
import torch
from torch import Tensor

from rlkit.adapters import EnvSpec
from rlkit.agents import ActorCriticAgent
from rlkit.agents.actor_critic import OwnModule
from rlkit.algos import Algo
from rlkit.errors import UsageError
from rlkit.evaluation import Policy
from rlkit.runners import files

FORMAT_VERSION = 1
FOLDER = "checkpoints"
_TENSORS, _META = "state.safetensors", "meta.json"
_NAME = re.compile(r"step_(\d+)(?:_(\d+))?")


def write_checkpoint(
    folder: Path, steps: int, agent: ActorCriticAgent, algo: Algo, config: Mapping[str, Any]
) -> Path:
    """Add a checkpoint to `folder`. One from the same step is kept, and the new one gets a suffix."""
    tensors = {
        # Copies, because safetensors refuses tied weights.
        f"{owner}.{name}": tensor.detach().to("cpu", copy=True).contiguous()
        for owner, state in (("agent", agent.state_dict()), ("algo", algo.state_dict()))
        for name, tensor in state.items()
    }
    content = safetensors.torch.save(tensors)
    meta = {
        "format_version": FORMAT_VERSION,
        "steps": steps,
        "sha256": hashlib.sha256(content).hexdigest(),
        "versions": {"torch": torch.__version__, "gymnasium": gymnasium.__version__},
        "algorithm": algo.name,
        **{key: config.get(key) for key in ("env", "env_args", "vectorized")},
        "agent": asdict(agent.settings),
        "own_module": agent.own_module,
        "spec": agent.spec.to_json(),
    }
    path, repeat = folder / f"step_{steps:010d}", 0
    while path.exists():
        repeat += 1
        path = folder / f"step_{steps:010d}_{repeat}"
    files.create_folder(path, {_TENSORS: content, _META: json.dumps(meta, indent=1).encode()})
    return path


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    meta: dict[str, Any]
    tensors: dict[str, Tensor]

    @classmethod
    def read(cls, run: str | os.PathLike[str]) -> "Checkpoint":
        """The latest checkpoint of a run folder, or the one that the path names."""
        path = _find(Path(run).expanduser())
        try:
            meta = json.loads((path / _META).read_bytes())
            if meta["format_version"] > FORMAT_VERSION:
                raise UsageError(
                    f"{path} has format version {meta['format_version']}, and this rlkit reads up to "
                    f"{FORMAT_VERSION}. Upgrade rlkit."
                )
            content = (path / _TENSORS).read_bytes()
            if hashlib.sha256(content).hexdigest() != meta["sha256"]:
                raise _damaged(path, f"{_TENSORS} does not match its SHA-256")
        except (OSError, json.JSONDecodeError, UnicodeError, LookupError, TypeError) as error:
            raise _damaged(path, f"{type(error).__name__}: {error}") from None
        return cls(path, meta, safetensors.torch.load(content))

    def policy(self, model: OwnModule | None = None, device: str | torch.device = "cpu") -> Policy:
        try:
            role, settings, spec = (
                self.meta["own_module"],
                self.meta["agent"],
                EnvSpec.from_json(self.meta["spec"]),
            )
        except (LookupError, TypeError, ValueError) as error:
            raise _damaged(self.path, f"{type(error).__name__}: {error}") from None
        if role and model is None:
            raise UsageError(
                f"{self.path} was trained with a custom {role}, and a checkpoint holds no code. "
                f"Load it in Python with rlkit.load_policy(path, model=your_{role})."
            )
        if model is not None and not role:
            raise UsageError(f"{self.path} holds the built-in model. Leave out model=.")
        if isinstance(model, torch.nn.Module):
            model = copy.deepcopy(model)  # the caller's own may still be training, or serve another policy
        agent = ActorCriticAgent(spec, device=device, **settings | ({role: model} if role else {}))
        weights = {
            key.removeprefix("agent."): t for key, t in self.tensors.items() if key.startswith("agent.")
        }
        try:
            agent.load_state_dict(weights)
        except RuntimeError as error:
            raise UsageError(
                f"The weights in {self.path} do not fit this {role or 'model'}. {error}"
            ) from None
        return Policy(agent)


def load_policy(
    run: str | os.PathLike[str], *, model: OwnModule | None = None, device: str | torch.device = "cpu"
) -> Policy:
    """The policy of a run's latest checkpoint, or of the checkpoint that `run` names.

    `model` is your own model or encoder, in the form that the agent took it, if the run had one.
    """
    return Checkpoint.read(run).policy(model, device)


def _find(path: Path) -> Path:
    if path.name in (_TENSORS, _META):
        path = path.parent
    if not path.is_dir():
        raise UsageError(f"{path} is not a folder. Give a run folder, or one of its checkpoints.")
    if (path / _META).exists() or (path / _TENSORS).exists():
        return path
    folder = path / FOLDER if (path / FOLDER).is_dir() else path
    found = {
        (int(match[1]), int(match[2] or 0)): entry
        for entry in folder.iterdir()
        if (match := _NAME.fullmatch(entry.name))
    }
    if not found:
        raise UsageError(f"{path} holds no checkpoint. Give the folder of a run that has saved one.")
    return found[max(found)]


def _damaged(path: Path, reason: str) -> UsageError:
    return UsageError(f"The checkpoint {path} is damaged ({reason}). Copy it again, or name an earlier one.")
