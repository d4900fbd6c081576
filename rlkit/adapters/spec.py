"""Everything that an agent needs to know about an env."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
from gymnasium.spaces import Dict

from rlkit import checks
from rlkit.adapters import spaces
from rlkit.adapters.mask_forms import Given
from rlkit.adapters.masks import MaskSource, mask_shapes, mask_spans
from rlkit.adapters.padded_spaces import Cap, padded
from rlkit.adapters.spaces import Space
from rlkit.adapters.wrappers import refuse_observation_normalizer
from rlkit.errors import UsageError


@dataclass(frozen=True)
class Unavailable:
    """A placeholder for a preprocessing function that cannot be imported, or is not allowed to be."""

    reason: str


OBSERVATION, STATE = "observation", "state"
"""With `critic_state`, the keys under which the agent gets a seat's observation and the game's state."""


@dataclass(frozen=True)
class GameSpec:
    """The seats of an env with several agents."""

    seats: tuple[str, ...]
    """The names of all the agents."""
    own_seats: tuple[str, ...] = ()
    """Those that the setting `seats` gave to the policy. Empty if it may play any."""
    has_state: bool = False
    """Whether the observations come with the game's `state()`."""
    is_turn_based: bool = True
    """False if the agents act at the same time, even if the env asks them one by one."""

    def __post_init__(self) -> None:
        for name in ("seats", "own_seats"):
            object.__setattr__(self, name, tuple(getattr(self, name)))


@dataclass(frozen=True)
class EnvSpec:
    """An env's spaces and masks, from which an agent is built. Every sampler has one, as `spec`."""

    observation_space: Space
    """What the agent sees: the env's observation space without the mask's key."""
    action_space: Space
    """The env's own action space."""
    mask_source: MaskSource | None = None
    """Where the env provides its action masks, or None if it has no masks."""
    masks: bool = True
    mask_key: str | None = None
    """`masks` and `mask_key` are the sampler's mask settings, which evaluation reuses."""
    tags: dict[str, str] = field(default_factory=dict)
    """What the env declares in `metadata["tags"]`, such as the version of its features."""
    duration_key: str | None = None
    """The key of `info` that holds each step's duration, if durations vary."""
    clipped_to: Space | None = None
    """The bounds that a ClipAction hides behind an unbounded action space."""
    normalizer: str | None = None
    """The name of a wrapper that is still learning how to scale observations."""
    normalizes_rewards: bool = False
    """Whether a wrapper is still learning how to scale rewards."""
    game: GameSpec | None = None
    """The seats, if the env has several agents. The spaces are then those of one."""
    preprocess: "str | Unavailable | None" = field(default=None, compare=False)
    """The name of the preprocessing that wrapped the env, which evaluation reuses."""
    ignored_keys: tuple[str, ...] = ()
    """Keys that are left out of a Dict observation. An env does not need to have them."""
    text_fields: tuple[str, ...] = field(default=(), compare=False)
    """The text fields of the env's observation, which are left out."""
    step_info: dict[str, tuple[int, ...]] = field(default_factory=dict, compare=False)
    """The keys of each step's info that batches keep, with their shapes."""
    saves_state: bool = field(default=False, compare=False)
    """Whether the env or a wrapper has `state_dict` and `load_state_dict`."""

    @classmethod
    def of(
        cls,
        env: Any,
        mask_source: MaskSource | None,
        caps: tuple[Cap | None, Cap | None] = (None, None),
        **options: Any,
    ) -> "EnvSpec":
        """`caps` are the settings `max_items` and `max_edges`."""
        observation_space = env.observation_space
        if mask_source and mask_source.place == "observation" and len(observation_space.spaces) > 1:
            observation_space = Dict(
                [item for item in observation_space.items() if item[0] != mask_source.key]
            )
        observation_space, text_fields = spaces.without_text(observation_space)
        observation_space = padded(observation_space, *caps)
        tags = checks.tags("the env's metadata['tags']", env.metadata.get("tags", {}))
        # The round trip refuses unsupported spaces, and leaves plain spaces that can be pickled.
        spec = cls.from_json(
            cls(observation_space, env.action_space, mask_source, tags=tags, **options).to_json()
        )
        for name, space in (("observation", spec.observation_space), ("action", spec.action_space)):
            if not any(np.prod(leaf.shape or ()) for leaf in spaces.leaf_spaces(space)):
                but = " but text, which no network here reads" * bool(text_fields and name == "observation")
                raise UsageError(f"The {name} space {space} holds no values{but}.")
        unsaved = {
            name: options[name] for name in ("preprocess", "step_info", "saves_state") if name in options
        }
        return replace(spec, **unsaved, text_fields=tuple(text_fields))

    @property
    def is_turn_based(self) -> bool:
        """Whether it is a game in which the agents take turns."""
        return self.game is not None and self.game.is_turn_based

    @property
    def has_state(self) -> bool:
        """Whether it is a game whose observations come with its `state()`."""
        return self.game is not None and self.game.has_state

    @property
    def n_own_seats(self) -> int:
        """The most seats that the policy plays at once. It is 1 outside a game."""
        return len(self.game.own_seats or self.game.seats) if self.game else 1

    @property
    def own_seats(self) -> tuple[str, ...]:
        """In a game, the seats that the policy is confined to, if any."""
        return self.game.own_seats if self.game else ()

    @property
    def mask_size(self) -> int:
        """The length of a flat mask, or 0 without masks."""
        return mask_spans(mask_shapes(self.action_space, self.mask_source))[-1][1] if self.mask_source else 0

    @property
    def has_mask_method(self) -> bool:
        """Whether masks can be asked for at any time, and do not come with a step's result."""
        return self.mask_source is not None and self.mask_source.place == "method"

    @property
    def bounded_action_space(self) -> Space:
        """The action space, with any bounds that a ClipAction hides."""
        return self.action_space if self.clipped_to is None else self.clipped_to

    @property
    def mask_given(self) -> Given:
        return self.mask_source.given if self.mask_source else ()

    def without(self, keys: tuple[str, ...]) -> "EnvSpec":
        """Returns the spec for a policy that does not see these keys of the observation."""
        if not (keys and isinstance(self.observation_space, Dict)):
            return self
        if self.game and self.game.has_state:
            seen = replace(self, observation_space=self.observation_space[OBSERVATION])
            return replace(seen, game=replace(self.game, has_state=False))
        kept = Dict([item for item in self.observation_space.items() if item[0] not in keys])
        return replace(self, observation_space=kept, ignored_keys=keys)

    def without_state(self) -> "EnvSpec":
        return self.without((STATE,)) if self.has_state else self

    def with_state(self, state_space: Space) -> "EnvSpec":
        assert self.game
        state_space = spaces.from_json(spaces.to_json(state_space, "state_space"))
        both = Dict([(OBSERVATION, self.observation_space), (STATE, state_space)])
        return replace(self, observation_space=both, game=replace(self.game, has_state=True))

    def difference(self, other: "EnvSpec", with_caps: bool = True) -> str | None:
        """Returns why an agent built for this spec cannot act in `other`, or None. Raises if no agent can.

        Without `with_caps`, sets may be padded to other sizes.
        """
        refuse_observation_normalizer(other.normalizer)
        other = other.without(self.ignored_keys)
        mine, theirs = (spaces.outline(spec.observation_space, with_caps) for spec in (self, other))
        if mine != theirs:
            source, keys = other.mask_source, dict(spaces.children(self.observation_space) or ())
            was_input = source and source.place == "observation" and source.key in keys
            fix = f" (masks=False or --no-masks keeps {source} as an input)" if was_input else ""
            return f"observations are {theirs}, not {mine}{fix}"
        # Dict equality ignores the order of the keys, but a policy depends on that order.
        mine, theirs = spaces.outline(self.action_space), spaces.outline(other.action_space)
        if self.action_space != other.action_space or mine != theirs:
            return f"actions are {other.action_space}, not {self.action_space}"
        if self.clipped_to is not None and self.clipped_to != other.clipped_to:
            return f"actions are clipped to {other.clipped_to or 'nothing'}, not {self.clipped_to}"
        if self.mask_source and not other.mask_source:
            return f"there are no masks, which were expected from {self.mask_source}"
        if self.mask_given != other.mask_given:
            theirs, mine = (str(mask_shapes(s.action_space, s.mask_source)) for s in (other, self))
            return f"the parts' masks have the shapes {theirs}, not {mine}, or depend on other parts"
        return tag_difference(self.tags, other.tags)

    def summary(self) -> dict[str, str]:
        observations = spaces.outline(self.observation_space)
        if self.text_fields:
            observations += f", leaving out the text in {', '.join(self.text_fields)}"
        masks = f"from {self.mask_source}" if self.mask_source else "none"
        if dependencies := [
            f"part {i} given {list(parts)}" for i, parts in enumerate(self.mask_given) if parts
        ]:
            masks += f", with {' and '.join(dependencies)}"
        clip = f", clipped to {self.clipped_to}" if self.clipped_to else ""
        lines = {"observations": observations, "actions": f"{self.action_space}{clip}", "masks": masks}
        lines |= {"seats": ", ".join(self.game.own_seats or self.game.seats)} if self.game else {}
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
            "clipped_to": spaces.to_json(self.clipped_to, "action_space") if self.clipped_to else None,
            "normalizer": self.normalizer,
            "normalizes_rewards": self.normalizes_rewards,
            **({"game": asdict(self.game)} if self.game else {}),
            "version": 2,
        }

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "EnvSpec":
        action_space = spaces.from_json(data["action_space"])
        # Version 1 looked for masks in fewer places, and a policy trained without masks must not get them.
        had_no_masks = "version" not in data and not data["mask_source"] and spaces.choices(action_space)
        return cls(
            spaces.from_json(data["observation_space"]),
            action_space,
            MaskSource(**data["mask_source"]) if data["mask_source"] else None,
            data["masks"] and not had_no_masks,
            data["mask_key"],
            data["tags"],
            data["duration_key"],
            spaces.from_json(data["clipped_to"]) if data.get("clipped_to") else None,
            data.get("normalizer"),
            data.get("normalizes_rewards", False),
            GameSpec(**data["game"]) if "game" in data else None,
        )


def tag_difference(trained: Mapping[str, str], now: Mapping[str, str]) -> str | None:
    changed = (key for key in sorted({*trained, *now}) if trained.get(key) != now.get(key))
    lines = (
        f"the tag {key} is {now.get(key, 'missing')}, not {trained.get(key, 'missing')}" for key in changed
    )
    return "; ".join(lines) or None
