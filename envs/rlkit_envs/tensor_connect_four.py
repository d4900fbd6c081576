"""Many games of Connect Four at once, in torch, against a scripted opponent."""

from functools import partial

import torch
from torch import Tensor

from rlkit_envs.connect_four_rules import COLUMNS, Games, Rules, checked_blunder, spaces
from rlkit_envs.tensor_env import Info, TensorEnv, Transition

State = tuple[Tensor, ...]


class TensorConnectFourEnv(TensorEnv):
    """The game of `ConnectFourVectorEnv`, with its mask in `info["action_mask"]`.

    An illegal move loses the game, since to raise an error would be to wait for the device at every step.
    """

    def __init__(self, num_envs: int = 1, device: torch.device | str = "cpu", blunder: float = 0.2) -> None:
        super().__init__(num_envs, device, *spaces(), noise_size=1 + COLUMNS)
        self.blunder = checked_blunder(blunder)
        self._rules = Rules(partial(torch.tensor, device=self.device))

    def start(self, noise: Tensor) -> tuple[State, Tensor, Info]:
        no_discs = torch.zeros(self.num_envs, dtype=torch.int64, device=self.device)
        games = Games(no_discs, no_discs.clone(), no_discs != 0)
        return tuple(games), self._rules.observation(games), {"action_mask": self._rules.mask(games)}

    def transition(self, state: State, action: Tensor, noise: Tensor) -> Transition:
        is_alert, whims = noise[:, :1] >= self.blunder, noise[:, 1:]
        games, won, lost, illegal = self._rules.play(Games(*state), action, is_alert, whims)
        reward, truncated = won.float() - (lost | illegal).float(), torch.zeros_like(won)
        info = {"action_mask": self._rules.mask(games)}
        return tuple(games), self._rules.observation(games), reward, games.over, truncated, info
