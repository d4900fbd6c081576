"""A user's algorithm: PPO with one more term in its loss."""

import rlkit


class Decayed(rlkit.PPO):
    def loss(self, minibatch):
        loss, stats = super().loss(minibatch)
        size = sum(p.square().sum() for p in self.agent.parameters())
        return loss + 1e-4 * size, stats | {"size": size}
