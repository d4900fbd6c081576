"""A user's module of subclasses."""

from torch import nn

import rlkit


class Flipped(rlkit.ActorCriticAgent):
    def forward(self, *args, **options):
        logits, *rest = super().forward(*args, **options)
        return -logits, *rest


class Leaning(rlkit.ActorCriticAgent):
    """It has an argument of its own, fixes a setting, and makes its encoder itself."""

    def __init__(self, spec, bonus=0.0, shape=float, **settings):
        super().__init__(spec, hidden=[3], encoder=nn.Linear(4, 5), **settings)
        self.bonus = shape(bonus)

    def forward(self, *args, **options):
        logits, *rest = super().forward(*args, **options)
        return logits + logits.new_tensor([0, self.bonus]), *rest


class WithBonus(rlkit.PPO):
    def update(self, batch):
        batch.reward[:] += 0.1
        return super().update(batch) | {"bonus": 0.1}


class Cautious(rlkit.PPO):
    """It has a default of its own, and fixes a setting."""

    def __init__(self, agent, lr=1e-5, **settings):
        super().__init__(agent, lr=lr, epochs=1, **settings)
