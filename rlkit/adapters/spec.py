"""All that an agent needs to know of an env."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Space

from rlkit import checks
from rlkit.adapters import spaces
from rlkit.adapters.masks import DEFAULT_KEY, MaskSource, mask_sizes
from rlkit.errors import UsageError


@dataclass(frozen=True)
class EnvSpec:
    observation_space: Space[Any]
    """What the agent sees: the env's own space, less the key that holds the mask."""
    action_space: Space[Any]
    mask_source: MaskSource | None = None
    """Where the env gives its masks. None if it has none."""
    masks: bool = True
    mask_key: str | None = None
    """The sampler's two mask options, which evaluation follows."""
    tags: dict[str, str] = field(default_factory=dict)
    """What the env declares in `metadata["tags"]`, such as the version of its features."""

    @classmethod
    def of(cls, env: Any, mask_source: MaskSource | None, masks: bool, mask_key: str | None) -> "EnvSpec":
        observation_space = env.observation_space
        if mask_source and mask_source.place == "observation" and len(observation_space.spaces) > 1:
            observation_space = Dict(
                [item for item in observation_space.items() if item[0] != mask_source.key]
            )
        tags = checks.tags("the env's metadata['tags']", env.metadata.get("tags", {}))
        # The round trip refuses what we cannot take, and leaves plain spaces that can be pickled.
        spec = cls.from_json(
            cls(observation_space, env.action_space, mask_source, masks, mask_key, tags).to_json()
        )
        if not any(np.prod(leaf.shape or ()) for leaf in spaces.leaf_spaces(spec.observation_space)):
            raise UsageError(f"The observation space {spec.observation_space} holds no values.")
        return spec

    @property
    def mask_size(self) -> int:
        """The length of a flat mask, or 0 without masks."""
        return sum(mask_sizes(self.action_space)) if self.mask_source else 0

    def difference(self, other: "EnvSpec") -> str | None:
        """Why an agent built for this spec cannot act in `other`, or None if it can."""
        mine, theirs = spaces.outline(self.observation_space), spaces.outline(other.observation_space)
        if mine != theirs:
            return f"observations are {theirs}, not {mine}"
        if self.action_space != other.action_space:
            return f"actions are {other.action_space}, not {self.action_space}"
        if self.mask_source and not other.mask_source:
            return f"there are no masks, which were expected from {self.mask_source}"
        return tag_difference(self.tags, other.tags)

    def summary(self) -> dict[str, str]:
        observations = spaces.outline(self.observation_space)
        masks = f"from {self.mask_source}" if self.mask_source else "none"
        if not self.mask_source and self.masks and not isinstance(self.action_space, Box):
            if "mask" in dict(spaces.children(self.observation_space) or ()):
                masks += (
                    " (if observation['mask'] is an action mask, pass mask_key='mask' or --mask-key mask)"
                )
            elif f"{DEFAULT_KEY}:" in observations:
                masks += f" (a nested {DEFAULT_KEY} is not used; move it to the top of the observation)"
        return {"observations": observations, "actions": str(self.action_space), "masks": masks}

    def to_json(self) -> dict[str, Any]:
        return {
            "observation_space": spaces.to_json(self.observation_space, "observation_space"),
            "action_space": spaces.to_json(self.action_space, "action_space", spaces.ACTION_KINDS),
            "mask_source": asdict(self.mask_source) if self.mask_source else None,
            "masks": self.masks,
            "mask_key": self.mask_key,
            "tags": self.tags,
        }

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "EnvSpec":
        return cls(
            spaces.from_json(data["observation_space"]),
            spaces.from_json(data["action_space"]),
            MaskSource(**data["mask_source"]) if data["mask_source"] else None,
            data["masks"],
            data["mask_key"],
            data["tags"],
        )


def tag_difference(trained: Mapping[str, str], now: Mapping[str, str]) -> str | None:
    changed = (key for key in sorted({*trained, *now}) if trained.get(key) != now.get(key))
    lines = (
        f"the tag {key} is {now.get(key, 'missing')}, not {trained.get(key, 'missing')}" for key in changed
    )
    return "; ".join(lines) or None
