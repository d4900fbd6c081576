"""A real cluster of two nodes on loopback."""

import numpy as np
import pytest
import ray
import torch
from ray.cluster_utils import Cluster

from rlkit import RaySampler, Runner, start_ray
from tests.offline import is_offline
from tests.toys import ROOT, Orders, arrays_of, parts, weights

assert is_offline(), "Run this through tests/offline.py"


@pytest.fixture(scope="module")
def cluster():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(ROOT))  # for the toy envs
        made = Cluster(initialize_head=True, head_node_args={"num_cpus": 1, "include_dashboard": False})
        made.other = made.add_node(num_cpus=1)
    start_ray(made.address)
    yield made
    ray.shutdown()
    made.shutdown()


def test_it_equals_the_serial_sampler_and_survives_the_loss_of_a_node(cluster):
    serial, agent, algo = parts(Orders, 5, 16, agent={"recurrent": "gru"})
    with RaySampler(Orders, 5, 16, seed=0, address=cluster.address) as sampler:
        assert sampler.workers == 2
        sent = set()
        for learns in (False, False, True, False):
            batch = sampler.collect(agent)
            for ours, theirs in zip(arrays_of(batch), arrays_of(serial.collect(agent)), strict=True):
                np.testing.assert_allclose(ours, theirs, atol=1e-4)
            sent.add(sampler._stored_weights[1].hex())
            if learns:
                algo.update(batch)
        assert len(sent) == 2  # once for each version

        def lose_a_node(row):
            if row["iteration"] == 2:
                cluster.remove_node(cluster.other, allow_graceful=False)

        before = weights(agent)
        with pytest.warns(UserWarning, match="was lost") as said:
            summary = Runner(sampler, agent, algo, quiet=True).train(iterations=5, until=lose_a_node)
    assert (summary["iteration"], summary["restarts"]) == (5, 1), [str(each.message) for each in said]
    assert not torch.equal(weights(agent), before)
