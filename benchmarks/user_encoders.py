"""What a user might write. rlkit and its peer get the same encoders."""

from torch import nn

WIDTH = 64


def layer_norm(n_inputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(n_inputs, WIDTH), nn.LayerNorm(WIDTH), nn.ReLU())


class Residual(nn.Module):
    def __init__(self, n_inputs: int) -> None:
        super().__init__()
        self.first = nn.Linear(n_inputs, WIDTH)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH)) for _ in range(2)
        )

    def forward(self, observation):
        features = self.first(observation)
        for block in self.blocks:
            features = features + block(features)
        return features


ENCODERS = {"layer norm": layer_norm, "residual": Residual}


def for_rlkit(name: str, spec) -> nn.Module:
    return ENCODERS[name](spec.observation_space.shape[0])


def for_sb3(space, name: str) -> nn.Module:
    encoder = ENCODERS[name](space.shape[0])
    encoder.features_dim = WIDTH
    return encoder
