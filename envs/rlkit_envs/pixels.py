"""Preprocessing for tasks that are learned from pixels. It needs OpenCV, which gymnasium resizes with."""

from typing import Any, SupportsFloat

import gymnasium
import numpy as np
from gymnasium import wrappers
from gymnasium.spaces import Box
from gymnasium.vector import VectorEnv

Env = gymnasium.Env[Any, Any]
Step = tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]


def atari(env: Env) -> Env:
    """No-op starts, 4 frames a step, grey 84 x 84, and a stack of 4, all as in ALE's own vector env.

    A `frameskip` that the env was made with takes the place of the 4. Rewards stay the game's own score.
    """
    game: Any = env.unwrapped
    if not isinstance(env, gymnasium.Env) or not hasattr(game, "_frameskip") or game._obs_type == "ram":
        raise ValueError("it takes one ALE game's pixels, as ALE/Pong-v5 has. A vector env has its own.")
    registered = gymnasium.registry.get(game.spec.id) if game.spec else None
    is_chosen = registered is None or game._frameskip != registered.kwargs.get("frameskip")
    frames = game._frameskip if is_chosen else 4
    if not isinstance(frames, int):
        raise ValueError(f"it skips a fixed number of frames, so frameskip cannot be {frames}.")
    game._frameskip = 1  # the wrapper skips them instead, because it pools the last two
    grey = wrappers.AtariPreprocessing(NoopStarts(env), noop_max=0, frame_skip=frames)
    return wrappers.FrameStackObservation(grey, 4, padding_type="zero")


def pong_court(env: VectorEnv[Any, Any, Any]) -> VectorEnv[Any, Any, Any]:
    """Crops the frames of ALE's vector env to Pong's court, without the score and the margins.

    A small network then has more pixels for the ball, and no digits to fit.
    """
    space = getattr(env, "single_observation_space", None)
    if not isinstance(space, Box) or len(space.shape) != 3:
        raise ValueError("it takes the grey frames of ALE's vector env. Pass vectorized=True (--vectorized).")
    depth, height, width = space.shape
    # On the screen of 210 x 160, the court spans rows 34 to 194, and the paddles columns 16 to 144.
    rows = slice(round(height * 34 / 210), round(height * 194 / 210))
    columns = slice(round(width * 16 / 160), round(width * 144 / 160))
    court = Box(0, 255, (depth, rows.stop - rows.start, columns.stop - columns.start), np.uint8)
    return wrappers.vector.TransformObservation(
        env, lambda frames: frames[..., rows, columns], single_observation_space=court
    )


def car_racing(env: Env, training: bool = False, brakes_in_turns: bool = False) -> Env:
    """4 frames a step, grey 48 x 48, a stack of 3, and `CruiseControl` for continuous actions.

    Rewards and episode ends are the env's own, except in training: see `StayOnTheRoad`.
    """
    if not hasattr(env.unwrapped, "lap_complete_percent"):
        raise ValueError("it takes CarRacing-v3.")
    env = RepeatWithoutDrawing(env, 4)
    if training:
        env = StayOnTheRoad(env)
    if isinstance(env.action_space, Box):
        env = CruiseControl(env, brakes_in_turns)
    grey = wrappers.GrayscaleObservation(wrappers.ResizeObservation(env, (48, 48)))
    return wrappers.FrameStackObservation(grey, 3)


def car_racing_braking(env: Env, training: bool = False) -> Env:
    """As `car_racing`, but hard steering also brakes. Hairpins are too rare for a short run to learn that."""
    return car_racing(env, training, brakes_in_turns=True)


class NoopStarts(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Lets 0 to 29 frames of an ALE game pass at each reset. gymnasium's own would be 1 to 30."""

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        game: Any = self.env.unwrapped
        _, info = self.env.reset(seed=seed, options=options)
        for _ in range(game.np_random.integers(30)):
            game.ale.act(0)
        return game._get_obs(), info | game._get_info()


class CruiseControl(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Actions are the steering and a wanted speed, which gas and brake then aim at.

    With the pedals themselves, a policy's mean action at a standstill is often the brake, for ever. The speed
    is read off the gauge in the picture, so nothing but pixels is used.
    """

    SPEEDS, FULL_LOCK = (35.0, 70.0), 0.4
    # With `brakes_in_turns`, what is added to the wanted speed on a straight and at full lock.
    ON_A_STRAIGHT, AT_FULL_LOCK = 6.0, -26.0

    def __init__(self, env: Env, brakes_in_turns: bool = False) -> None:
        super().__init__(env)
        self.action_space, self._brakes_in_turns = Box(-1, 1, (2,), np.float32), brakes_in_turns

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self.speed = 0.0
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> Step:
        lack = np.interp(action[1], (-1, 1), self.SPEEDS) - self.speed
        if self._brakes_in_turns:
            lack += np.interp(action[0] ** 2, (0, 1), (self.ON_A_STRAIGHT, self.AT_FULL_LOCK))
        # Full gas spins the rear wheels, and a brake of 0.9 locks all four.
        gas, brake = np.clip(lack / 25, 0, 0.6), np.clip(-(lack + 3) / 25, 0, 0.7)
        result = self.env.step(np.array([self.FULL_LOCK * action[0], gas, brake], np.float32))
        self.speed = float(result[0][84:94, 13, 0].sum()) / 255 / 0.048  # the white bar; about 4 high
        return result


class RepeatWithoutDrawing(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Repeats an action in CarRacing and sums the rewards. Only the last frame is drawn, as that is slow."""

    def __init__(self, env: Env, repeats: int) -> None:
        super().__init__(env)
        self._repeats = repeats
        if env.render_mode != "human":
            self.metadata = env.metadata | {"render_fps": env.metadata["render_fps"] / repeats}

    def step(self, action: Any) -> Step:
        game: Any = self.env.unwrapped
        draw, total = game._render, 0.0
        game._render = lambda mode: game.state.copy() if mode == "state_pixels" else draw(mode)
        try:
            for _ in range(self._repeats):
                _, reward, terminated, truncated, info = self.env.step(action)
                total += float(reward)
                if terminated or truncated:
                    break
        finally:
            del game._render
        game.state = draw("state_pixels")
        return game.state, total, terminated, truncated, {"lap_finished": False} | info


class StayOnTheRoad(gymnasium.Wrapper[Any, Any, Any, Any]):
    """For training. A lap counts only with all of its tiles, so leaving the centre line has a cost, and a
    step off the road costs about a tile more.

    A car that reaches no new tile for a while is terminated. A finished lap is only truncated: nothing on
    the screen foretells it, so its value should not fall.
    """

    OFF_ROAD_COST, EDGE_COST, PATIENCE = 3.0, 2.0, 12
    HALF_WIDTH = 40 / 6

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self._left = self.PATIENCE
        start = self.env.reset(seed=seed, options=options)
        game: Any = self.env.unwrapped
        _, angle, x, y = np.array(game.track).T
        self._centres, self._sideways = x + 1j * y, np.exp(1j * angle)
        return start

    def step(self, action: Any) -> Step:
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._left = self.PATIENCE if float(reward) > 0 else self._left - 1
        game: Any = self.env.unwrapped
        share_off_road = sum(not wheel.tiles for wheel in game.car.wheels) / 4
        is_lost = (terminated and not info["lap_finished"]) or not self._left
        cost = self.OFF_ROAD_COST * share_off_road + self.EDGE_COST * self._offset(game) ** 2
        return observation, float(reward) - cost, is_lost, truncated or info["lap_finished"], info

    def _offset(self, game: Any) -> float:
        """How far the car is from the centre line: 0 on it, and 1 at the edge of the road or beyond."""
        apart = complex(*game.car.hull.position) - self._centres
        nearest = np.abs(apart).argmin()
        return min(1.0, float(abs((apart[nearest] / self._sideways[nearest]).real)) / self.HALF_WIDTH)
