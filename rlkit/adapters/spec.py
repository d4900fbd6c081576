"""All that an agent needs to know of an env."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
from gymnasium.spaces import Dict, Space

from rlkit import checks
from rlkit.adapters import spaces
from rlkit.adapters.mask_forms import Given
from rlkit.adapters.masks import DEFAULT_KEY, MaskSource, mask_shapes, mask_spans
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
    duration_key: str | None = None
    """The key of `info` that says how long each step took, if steps differ."""

    @classmethod
    def of(cls, env: Any, mask_source: MaskSource | None, **options: Any) -> "EnvSpec":
        observation_space = env.observation_space
        if mask_source and mask_source.place == "observation" and len(observation_space.spaces) > 1:
            observation_space = Dict(
                [item for item in observation_space.items() if item[0] != mask_source.key]
            )
        tags = checks.tags("the env's metadata['tags']", env.metadata.get("tags", {}))
        # The round trip refuses what we cannot take, and leaves plain spaces that can be pickled.
        spec = cls.from_json(
            cls(observation_space, env.action_space, mask_source, tags=tags, **options).to_json()
        )
        for name, space in (("observation", spec.observation_space), ("action", spec.action_space)):
            if not any(np.prod(leaf.shape or ()) for leaf in spaces.leaf_spaces(space)):
                raise UsageError(f"The {name} space {space} holds no values.")
        return spec

    @property
    def mask_size(self) -> int:
        """The length of a flat mask, or 0 without masks."""
        return mask_spans(mask_shapes(self.action_space, self.mask_source))[-1][1] if self.mask_source else 0

    @property
    def mask_given(self) -> Given:
        return self.mask_source.given if self.mask_source else ()

    def difference(self, other: "EnvSpec") -> str | None:
        """Why an agent built for this spec cannot act in `other`, or None if it can."""
        mine, theirs = spaces.outline(self.observation_space), spaces.outline(other.observation_space)
        if mine != theirs:
            return f"observations are {theirs}, not {mine}"
        # Two Dicts are equal whatever the order of their keys, which a policy depends on.
        mine, theirs = spaces.outline(self.action_space), spaces.outline(other.action_space)
        if self.action_space != other.action_space or mine != theirs:
            return f"actions are {other.action_space}, not {self.action_space}"
        if self.mask_source and not other.mask_source:
            return f"there are no masks, which were expected from {self.mask_source}"
        if self.mask_given != other.mask_given:
            theirs, mine = (str(mask_shapes(s.action_space, s.mask_source)) for s in (other, self))
            return f"the parts' masks have the shapes {theirs}, not {mine}, or depend on other parts"
        return tag_difference(self.tags, other.tags)

    def summary(self) -> dict[str, str]:
        observations = spaces.outline(self.observation_space)
        masks = f"from {self.mask_source}" if self.mask_source else "none"
        if pairs := [f"part {i} given {list(parts)}" for i, parts in enumerate(self.mask_given) if parts]:
            masks += f", with {' and '.join(pairs)}"
        if not self.mask_source and self.masks and spaces.choices(self.action_space):
            if "mask" in dict(spaces.children(self.observation_space) or ()):
                masks += (
                    " (if observation['mask'] is an action mask, pass mask_key='mask' or --mask-key mask)"
                )
            elif f"{DEFAULT_KEY}:" in observations:
                masks += f" (a nested {DEFAULT_KEY} is not used; move it to the top of the observation)"
        lines = {"observations": observations, "actions": str(self.action_space), "masks": masks}
        return lines | ({"durations": f"from info[{self.duration_key!r}]"} if self.duration_key else {})

    def to_json(self) -> dict[str, Any]:
        return {
            "observation_space": spaces.to_json(self.observation_space, "observation_space"),
            "action_space": spaces.to_json(self.action_space, "action_space"),
            "mask_source": asdict(self.mask_source) if self.mask_source else None,
            "masks": self.masks,
            "mask_key": self.mask_key,
            "tags": self.tags,
            "duration_key": self.duration_key,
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
            data["duration_key"],
        )


def tag_difference(trained: Mapping[str, str], now: Mapping[str, str]) -> str | None:
    changed = (key for key in sorted({*trained, *now}) if trained.get(key) != now.get(key))
    lines = (
        f"the tag {key} is {now.get(key, 'missing')}, not {trained.get(key, 'missing')}" for key in changed
    )
    return "; ".join(lines) or None
