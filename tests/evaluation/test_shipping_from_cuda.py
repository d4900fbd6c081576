"""A policy on a GPU gives what it gives on the CPU: in batches, at other sizes, saved and exported."""

import gymnasium
import numpy as np
import pytest

import rlkit
from rlkit.capture.onnx_runtime import import_onnxruntime
from tests.capture.pairs import REPLAY, boxed
from tests.sets.toys import PickNeighbour
from tests.toys import Jobs, Masked

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("error::rlkit.errors.RlkitWarning")]

TOUR = "rlkit_envs:TravellingSalesman-v0"
PICK = {"agent": {"candidates": "observation", "attention": 1}}
SHORT = {"n_envs": 4, "horizon": 8, "iterations": 2, "seed": 0, "device": "cuda", "quiet": True}
# The algorithm, its settings, and an env to play.
RUNS = {
    "masked": ("ppo", {"env": Masked}, Masked),
    "recurrent": ("ppo", {"env": Masked, "agent": {"recurrent": "lstm", "previous_action": True}}, Masked),
    "dqn": ("dqn", {"env": Masked, "algo": REPLAY}, Masked),
    "sac": ("sac", {"env": boxed, "algo": REPLAY}, boxed),
    "tour": ("ppo", {"env": TOUR, **PICK}, lambda: gymnasium.make(TOUR, n_cities=9)),
    "graph": ("ppo", {"env": PickNeighbour, "max_items": 5, "max_edges": 5, **PICK}, PickNeighbour),
}


def starts(env):
    """Returns six first observations, and their masks if the env has any."""
    observations, masks = [], []
    for seed in range(6):
        observation, info = env.reset(seed=seed)
        observations.append(observation)
        has_method = env.has_wrapper_attr("action_masks")
        masks.append(env.get_wrapper_attr("action_masks")() if has_method else info.get("action_mask"))
    return observations, None if masks[0] is None else np.array(masks)


def outputs(policy, observations, masks):
    state = {"state": policy.initial_state(len(observations))} if policy.agent.state_size else {}
    actions = policy.act_batch(observations, masks, **state)
    results = [*(actions if state else [actions]), policy.values(observations, masks, **state)]
    if isinstance(policy.agent, rlkit.ActorCriticAgent):
        results.append(policy.probabilities(observations, masks, **state))
    return results


@pytest.mark.parametrize("name", RUNS)
def test_it_gives_the_cpus_outputs_and_is_saved_and_exported(name):
    algorithm, settings, make_env = RUNS[name]
    run, inputs = rlkit.train(algorithm, **SHORT, **settings), starts(make_env())
    on_gpu = rlkit.load_policy(run, device="cuda")
    rlkit.export_onnx(on_gpu, "from_gpu.onnx")
    saved = rlkit.load_policy(on_gpu.save("saved"))
    assert (on_gpu.agent.device.type, saved.agent.device.type) == ("cuda", "cpu")
    expected = outputs(rlkit.load_policy(run), *inputs)
    for policy in (on_gpu, saved):
        for found, wanted in zip(outputs(policy, *inputs), expected, strict=True):
            np.testing.assert_allclose(found, wanted, rtol=2e-3, atol=2e-3)
    if name in ("masked", "dqn", "tour"):
        session = import_onnxruntime().InferenceSession("from_gpu.onnx")
        feed = {"observation": np.array(inputs[0]), "mask": inputs[1].astype(bool)}
        assert session.run(["action"], feed)[0].tolist() == expected[0].tolist()


@pytest.mark.parametrize("mode", ["serial", "gpu", "async"])
def test_a_callback_steers_a_run(mode):
    costs = []

    def steer(runner, batch, row):
        runner.sampler.set_attr("level", 2)
        costs.append((batch.info["cost"] - batch.observation[:-1, :, 1])[batch.valid])

    options = SHORT | {"iterations": 4, "eval_every_steps": 64, "eval_env_args": {"level": 30}}
    options |= {} if mode == "serial" else {"workers": 2}
    run = rlkit.train("ppo", env=Jobs, mode=mode, step_info_keys=["cost"], callbacks=[steer], **options)
    assert len(costs) == 4
    assert set(np.concatenate(costs)) == {1}
    assert rlkit.load_policy(run / "best").origin["steps"] >= 64
