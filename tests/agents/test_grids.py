"""Small grids get convolutions, and text is left out."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, Text

import rlkit
from rlkit.adapters import EnvSpec
from rlkit.cli.main import main
from rlkit.models.encoders import GridEncoder
from rlkit.models.inputs import grid_layout
from tests.toys import Sampled


@pytest.mark.parametrize(
    ("shape", "layout"),
    [
        ((7, 7, 3), (3, 7, 7, True)),
        ((2, 6, 7), (2, 6, 7, False)),
        ((8, 8, 111), (111, 8, 8, True)),
        ((17, 9, 9), (17, 9, 9, False)),
        ((6, 7), None),
        ((4, 2, 9), None),
    ],
)
def test_layouts(shape, layout):
    assert grid_layout(shape) == layout


@pytest.mark.parametrize("shape", [(2, 6, 7), (6, 7, 2)])
def test_it_equals_a_pooled_convolution_beside_the_cells(shape):
    encoder, grid = GridEncoder(shape), torch.randn(5, *shape, generator=torch.Generator().manual_seed(0))
    kernel = encoder.filters.weight.reshape(32, 3, 3, 2).permute(0, 3, 1, 2)
    planes = grid if shape[0] == 2 else grid.permute(0, 3, 1, 2)
    pooled = torch.conv2d(planes, kernel, encoder.filters.bias, padding=1).relu().amax((2, 3))
    torch.testing.assert_close(encoder(grid), torch.cat([pooled, grid.flatten(1)], 1))


def test_it_can_be_turned_off_where_there_is_a_grid():
    spec = EnvSpec(Box(0, 1, (2, 6, 7)), Discrete(2))
    assert [len(rlkit.QAgent(spec, grid_cnn=on).features.grids) for on in (True, False)] == [1, 0]
    with pytest.raises(rlkit.UsageError, match="grid_cnn=False does nothing"):
        rlkit.QAgent(EnvSpec(Box(0, 1, (6, 7)), Discrete(2)), grid_cnn=False)


def test_minigrid_trains_captured_and_evaluates_with_no_wrapper(capsys, recwarn):
    env = "minigrid:MiniGrid-DoorKey-5x5-v0"
    assert main(f"train ppo --env {env} --steps 64 --horizon 8 --algo.compile --run-dir run".split()) == 0
    assert "leaving out the text in mission" in capsys.readouterr().out
    assert not [each for each in recwarn if "eager" in str(each.message)]
    policy = rlkit.load_policy("run")
    assert len(policy.agent.features.grids) == 1
    assert policy.act(gymnasium.make(env).reset(seed=0)[0]) in range(7)
    assert main(["eval", "run", "--episodes", "1"]) == 0


def test_text_is_left_out_at_any_depth_but_cannot_be_all():
    space = Dict(a=Text(5), b=Dict(c=Text(3), d=Discrete(2)), e=Dict(f=Text(1)))
    with rlkit.SerialSampler(lambda: Sampled(space), 2, 4) as sampler:
        assert sampler.spec.observation_space == Dict(b=Dict(d=Discrete(2)))
        assert sampler.spec.text_fields == ("a", "b.c", "e.f")
        assert np.isin(sampler.collect(rlkit.QAgent(sampler.spec)).observation["b"]["d"], [0, 1]).all()
    with pytest.raises(rlkit.UsageError, match="no values but text"):
        rlkit.SerialSampler(lambda: Sampled(Dict(a=Text(5))))
