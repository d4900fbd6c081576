from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, Graph, GraphInstance, MultiDiscrete, Sequence

import rlkit
from rlkit import DQN, PPO, ActorCriticAgent, EnvError, Policy, QAgent, SerialSampler, UsageError, evaluate
from rlkit.adapters.padded_spaces import padded
from rlkit.adapters.values import observation_reader
from rlkit.capture.onnx_runtime import import_onnxruntime
from rlkit.cli.main import main
from rlkit.models.sets import MessagePassing, Routes
from tests.conftest import MODES
from tests.sets.toys import Crowd, PickLargest, PickNeighbour

TOUR, SHOP = "rlkit_envs:TravellingSalesman-v0", "rlkit_envs:JobShop-v0"
GRAPH = {"max_items": 5, "max_edges": 5}
PICK = {"candidates": "observation", "embedding_size": 16}


def trained(env, caps, batches=1, compile=False, **options):
    with SerialSampler(env, 16, 16, seed=0, **caps) as sampler:
        agent = ActorCriticAgent(sampler.spec, seed=0, **options)
        algo = PPO(agent, lr=3e-3, epochs=4, compile=compile)
        for _ in range(batches):
            algo.update(sampler.collect(agent))
    assert not algo.objectives["loss"].captured.obstacle
    return Policy(agent)


def test_padded_forms_worked_out_by_hand():
    item = Dict([("kind", Discrete(3, start=1)), ("at", Box(0, 9, (2,))), ("flags", MultiDiscrete([2, 2]))])
    rows = [[1, 0, 0, 1, 4, 5, 1, 0, 0, 1], [0] * 10]
    read = observation_reader(padded(Sequence(item), 2, None))
    assert read(({"kind": 3, "at": [4, 5], "flags": [0, 1]},)).tolist() == rows
    assert not read(()).any()
    stacked = {"kind": np.array([3]), "at": np.array([[4, 5]]), "flags": np.array([[0, 1]])}
    assert observation_reader(padded(Sequence(item, stack=True), 2, None))(stacked).tolist() == rows
    read = observation_reader(padded(Graph(Box(0, 9, (1,)), None), 3, 2))
    graph = read(GraphInstance(np.array([[7], [8]]), None, np.array([[1, 0]])))
    assert graph["nodes"].tolist() == [[1, 7], [1, 8], [0, 0]]
    assert graph["edges"].tolist() == [[1, 1, 0], [0, 0, 0]]
    assert not read(GraphInstance(np.array([[7]]), None, None))["edges"].any()
    with pytest.raises(UsageError, match="an edge at node 2, but only 2 nodes"):
        read(GraphInstance(np.array([[7], [8]]), None, np.array([[1, 2]])))
    with pytest.raises(UsageError, match="NaN"):
        read(GraphInstance(np.array([[np.nan]]), None, None))


def test_caps_must_be_stated_and_are_enforced():
    with pytest.raises(UsageError, match="--max-items N"):
        SerialSampler(Crowd)
    with pytest.raises(UsageError, match="--max-edges"):
        SerialSampler(PickNeighbour, max_items=5)
    with pytest.raises((UsageError, EnvError), match=r"has [45] items, but is padded to 3. Raise max_items"):
        trained(Crowd, {"max_items": 3})
    with pytest.raises(UsageError, match="Set max_items to the action's size"):
        trained(PickLargest, {"max_items": 6}, **PICK)
    with pytest.raises(UsageError, match="max_items=3 does nothing"):
        SerialSampler("CartPole-v1", max_items=3)
    with pytest.raises(UsageError, match="attention=1 does nothing"):
        trained("CartPole-v1", {}, attention=1)


def test_padding_reaches_no_output_and_no_normaliser():
    small, large = (trained(Crowd, {"max_items": cap}, 2, attention=1).agent for cap in (5, 12))
    for name, weights in small.state_dict().items():
        assert torch.allclose(weights, large.state_dict()[name], atol=1e-3), name
    assert small.inputs[0].mean.tolist() == pytest.approx([0.5, 0.5], abs=0.05)
    rows = torch.zeros(2, 5, 3)
    rows[:, :2] = 1
    rows[1, 2:, 1:] = 1e30
    (first, second), _, _ = small(rows)
    assert torch.allclose(first, second)
    assert small(torch.zeros(1, 5, 3))[1].isfinite().all()


@pytest.mark.parametrize("seed", range(3))
def test_the_order_of_nodes_and_edges_does_not_matter(seed):
    policy, generator = trained(PickNeighbour, GRAPH, 3, attention=2, **PICK), np.random.default_rng(seed)
    graph = GraphInstance(
        generator.random((9, 1)), generator.integers(2, size=20), generator.integers(9, size=(20, 2))
    )
    nodes, edges = generator.permutation(9), generator.permutation(20)
    shuffled = GraphInstance(graph.nodes[nodes], graph.edges[edges], nodes.argsort()[graph.edge_links[edges]])
    first, second = policy.probabilities([graph, shuffled])
    assert np.allclose(first[nodes], second, atol=1e-6)
    assert first.std() > 1e-4
    assert np.ptp(policy.values([graph, shuffled])) < 1e-5


@pytest.mark.parametrize("n_edge_features", [0, 1])
def test_messages_worked_out_by_hand(n_edge_features):
    layer = MessagePassing(1, n_edge_features)
    weights = {"send": [[1], [10]], "widen": [[0, 1, 100, 0, 0]], "narrow": [[1]], "edge": [[2], [0]]}
    for name, linear in layer.named_children():
        linear.weight.data = torch.tensor(weights[name], dtype=torch.float32)
    # The first graph has 0 -> 2 and 1 -> 2, and the second only 1 -> 0. The last value is an edge's feature.
    edges = torch.tensor([[[1.0, 0, 2, 1], [1, 1, 2, 3]], [[1, 1, 0, 5], [0, 0, 0, 0]]])
    routes = Routes.of(edges[..., : 3 + n_edge_features], 3)
    nodes = torch.tensor([[1.0, 2, 4], [8, 16, 32]])[..., None]
    along = [[0, 0, 1.5 + 4 * n_edge_features], [16 + 10 * n_edge_features, 0, 0]]
    against = [[40, 40, 0], [0, 80, 0]]
    assert routes.counts.view(2, 3, 2).tolist() == [[[0, 1], [0, 1], [2, 0]], [[1, 0], [0, 1], [0, 0]]]
    assert (layer(nodes, routes) - nodes)[..., 0].tolist() == (along + 100 * np.array(against)).tolist()


def test_attention_lets_a_candidate_depend_on_the_others():
    with SerialSampler(TOUR, env_args={"n_cities": 4}) as sampler:
        encoders = [ActorCriticAgent(sampler.spec, attention=n, **PICK).features.candidates for n in (0, 1)]
    cities, legal = torch.rand(1, 4, 10).repeat(3, 1, 1), torch.tensor([[True, True, True, False]] * 3)
    cities[1, 1] += 1
    cities[2, 3] += 1
    alone, attending = (encoder(cities, legal)[0][:, 0] for encoder in encoders)
    assert torch.equal(alone[0], alone[1])
    assert not torch.allclose(attending[0], attending[1])
    assert torch.allclose(attending[0], attending[2])


@pytest.mark.parametrize(
    ("env", "caps", "options"),
    [
        (PickLargest, {"max_items": 5}, PICK | {"attention": 1}),
        (partial(PickLargest, kind="tuple"), {"max_items": 5}, PICK),
        (partial(PickLargest, kind="dict"), {"max_items": 5}, {"candidates": "jobs"}),
        (PickNeighbour, GRAPH, PICK | {"compile": True, "attention": 1}),
    ],
)
def test_what_is_learned_on_few_items_works_on_many(env, caps, options):
    policy, large = trained(env, caps, 14, **options), partial(env, 20)
    assert evaluate(policy, env, 50).return_mean > 0.85
    together = evaluate(policy, large, 50, n_envs=8)
    assert together.return_mean > 0.7
    one = large()
    assert [one.step(policy.act(one.reset(seed=seed)[0]))[1] for seed in range(50)] == together.returns


def test_a_graph_task_needs_its_messages():
    assert (
        evaluate(trained(PickNeighbour, GRAPH, 14, message_passing=0, **PICK), PickNeighbour).return_mean
        < 0.6
    )


def test_dqn_learns_from_a_set_and_is_evaluated_past_its_cap():
    with SerialSampler(Crowd, 8, 4, seed=0, max_items=5) as sampler:
        agent = QAgent(sampler.spec, embedding_size=16, seed=0)
        algo = DQN(agent, learning_starts=200, compile=False, planned_steps=3000)
        while sampler.steps < 3000:
            algo.update(sampler.collect(agent))
    assert evaluate(agent, partial(Crowd, 30), 100, n_envs=4).return_mean > 0.95


@pytest.mark.parametrize("make", [MODES["cpu"], SerialSampler])
def test_workers_and_vector_envs_pad_too(make):
    def vector_env(num_envs):
        return gymnasium.vector.SyncVectorEnv([Endless] * num_envs)

    class Endless(PickNeighbour):
        def step(self, action):
            return self.reset()[0], 0.0, False, False, {}

    with make(vector_env, 4, 4, **GRAPH) as sampler:
        graph = sampler.collect(ActorCriticAgent(sampler.spec)).observation
    assert (graph["nodes"][..., 0] == graph["edges"][..., 0]).all()
    assert set(graph["nodes"][..., 0].sum(2).ravel()) == {3, 4, 5}


@pytest.mark.parametrize("mode", ["serial", "cpu"])
def test_a_curriculum_and_init_change_the_size(mode):
    stages = [{"env_args": {"n_cities": n}, "steps": 128} for n in (4, 6)]
    settings = {
        "n_envs": 4,
        "horizon": 16,
        "seed": 0,
        "quiet": True,
        "env": TOUR,
        "env_args": {"n_cities": 9},
    }
    settings |= {"agent": PICK | {"attention": 1}, "algo": {"lr": 1e-3}, "stages": stages, "mode": mode}
    rlkit.train("ppo", "whole", iterations=6, eval_every_steps=128, eval_episodes=2, **settings)
    assert rlkit.load_policy(rlkit.train("ppo", "parts", iterations=3, **settings)).spec.action_space.n == 6
    rlkit.train("ppo", "parts", resume=True, iterations=6, quiet=True)
    whole, parts = (rlkit.load_policy(run).agent for run in ("whole", "parts"))
    assert all(map(torch.equal, whole.parameters(), parts.parameters()))
    assert evaluate(whole, TOUR, 1, env_args={"n_cities": 30}).lengths == [29]
    rlkit.train("ppo", "larger", env=TOUR, init="whole", iterations=1, horizon=4, quiet=True)
    assert rlkit.load_policy("larger").spec.action_space.n == 20


def test_weights_that_depend_on_the_size_are_still_refused():
    with pytest.raises(UsageError, match=r"observations are Box\(\(7, 6\)"):
        evaluate(trained(SHOP, {}), SHOP, env_args={"n_jobs": 7})
    with pytest.raises(UsageError, match="observations are"):
        evaluate(trained(SHOP, {}, **PICK), TOUR)


def test_candidates_among_other_parts_of_an_action_change_their_number():
    env = gymnasium.make("rlkit_envs:SearchAndClear-v0", n_sites=9)
    policy = trained("rlkit_envs:SearchAndClear-v0", {}, candidates="sites")
    assert policy.spec.action_space != env.action_space
    assert len(evaluate(policy, lambda: env, 1, stochastic=True).returns) == 1


@pytest.mark.parametrize("is_graph", [False, True])
def test_onnx_takes_any_size(is_graph):
    policy = trained(PickNeighbour if is_graph else TOUR, GRAPH if is_graph else {}, attention=1, **PICK)
    assert rlkit.export_onnx(policy, "policy.onnx")["probabilities"] == "float32[N, n]"
    session = import_onnxruntime().InferenceSession("policy.onnx")
    env = PickNeighbour(40) if is_graph else gymnasium.make(TOUR, n_cities=40).unwrapped
    observation, mask = env.reset(seed=0)[0], None
    if is_graph:
        rows = observation_reader(padded(env.observation_space, 40, 50))(observation)
        inputs = {f"observation.{key}": part[None] for key, part in rows.items()}
    else:
        inputs = {"observation": observation[None], "mask": (mask := env.action_masks()[None])}
    action, probabilities, value = session.run(None, inputs)
    expected = policy.probabilities([observation], mask)
    assert np.allclose(probabilities[:, : expected.shape[1]], expected, atol=1e-5)
    assert np.allclose(value, policy.values([observation], mask), atol=1e-3)
    assert probabilities[0, action[0]] == pytest.approx(expected.max(), abs=1e-5)


def test_a_curriculum_grows_a_sequence_of_candidates():
    stages = [{"env_args": {"size": size}, "steps": 32} for size in (2, 3)]
    settings = {"env": PickLargest, "max_items": 5, "n_envs": 4, "horizon": 8, "agent": PICK, "quiet": True}
    rlkit.train("ppo", "run", iterations=2, stages=stages, **settings)
    assert rlkit.load_policy("run").spec.observation_space.shape == (3, 3)
    rlkit.train("ppo", "run", resume=True, iterations=3, quiet=True)
    assert rlkit.load_policy("run").spec.observation_space.shape == (5, 3)


def test_masks_in_any_place_tell_the_number_of_candidates():
    class TwoParts(PickLargest):
        def __init__(self, size=5):
            super().__init__(size)
            self.action_space = Dict(item=Discrete(size), mode=Discrete(2))
            self.observation_space = Dict(items=self.observation_space, action_mask=Box(0, 1, (size + 2,)))

        def reset(self, **options):
            self.mask = (np.arange(self.size + 2) != self.size).astype(np.float32)
            return {"items": super().reset(**options)[0][:2], "action_mask": self.mask}, {}

        def step(self, action):
            return None, 0.0, True, False, {}

    policy, (observation, _) = (
        trained(TwoParts, {"max_items": 5}, candidates="items"),
        TwoParts(9).reset(seed=0),
    )
    nested = {"item": np.ones(9), "mode": [0, 1]}
    assert policy.act(observation) == policy.act(observation, nested)
    assert policy.probabilities([observation]).shape == (1, 11)
    assert policy.act_batch([observation] * 2, [nested] * 2)["mode"].tolist() == [1, 1]


def test_other_forms_of_a_batch_and_a_feature_too_many():
    graphs = gymnasium.vector.SyncVectorEnv([partial(PickNeighbour, 12)] * 4).reset(seed=0)[0]
    policy = trained(PickNeighbour, GRAPH, **PICK)
    assert policy.act_batch(graphs).tolist() == [policy.act(graph) for graph in graphs]
    with pytest.raises(UsageError, match="more than its space declares"):
        trained(Crowd, {"max_items": 5}).act(np.full((7, 3), 0.5))


def test_a_module_that_depends_on_the_cap_keeps_it():
    policy = trained(
        Crowd, {"max_items": 5}, encoder=torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(15, 8))
    )
    with pytest.raises(UsageError, match="has 7 items, but is padded to 5"):
        policy.act(np.ones((7, 2)))
    assert rlkit.export_onnx(policy, "policy.onnx")["observation"] == "float32[N, 5, 3]"


def test_a_resized_agent_shares_its_distributions_weights():
    class Tempered(ActorCriticAgent):
        def make_distribution(self):
            distribution = super().make_distribution()
            distribution.temperature = torch.nn.Parameter(torch.ones(()))
            return distribution

    with SerialSampler(TOUR) as sampler:
        agent = Tempered(sampler.spec, **PICK)
    assert agent.resized((30,)).distribution.temperature is agent.distribution.temperature


def test_cloning_takes_other_caps_and_refuses_a_pick_of_padding():
    policy = trained(PickLargest, {"max_items": 5}, **PICK)
    assert rlkit.clone(policy.agent, rlkit.record(policy, PickLargest, 8), epochs=1)["log_prob"] > -3
    careless = type("Careless", (PickLargest,), {"step": lambda *_: (None, 0, True, False, {})})
    with pytest.raises(UsageError, match="mask"):
        rlkit.clone(policy.agent, rlkit.record("random", partial(careless, 8), 20, max_items=8), epochs=1)


class Shop(gymnasium.Env):
    """One of 3 jobs is picked, beside a set of 6 machines."""

    observation_space = Dict({key: Sequence(Box(0, 1, (1,)), stack=True) for key in ("jobs", "machines")})
    action_space = Discrete(3)

    def reset(self, *, seed=None, options=None):
        return {"jobs": np.ones((3, 1), np.float32), "machines": np.ones((6, 1), np.float32)}, {}

    def step(self, action):
        return self.reset()[0], 1.0, True, False, {}


def test_each_set_may_have_a_cap_of_its_own():
    line = "train ppo --env tests.sets.test_sets:Shop --agent.candidates jobs --iterations 1 --horizon 4"
    assert main([*line.split(), "--max-items", "jobs=3,machines=6", "--run-dir", "run"]) == 0
    assert main(["resume", "run", "--steps", "64"]) == 0
    steps = rlkit.record(rlkit.load_policy("run"), Shop, 1).steps
    assert (steps.observation["jobs"].shape, steps.observation["machines"].shape) == ((1, 3, 2), (1, 6, 2))
    with pytest.raises(UsageError, match="--max-items machines=N"):
        SerialSampler(Shop, max_items={"jobs": 3})
    with pytest.raises(UsageError, match="tools"):
        SerialSampler(Shop, max_items={"jobs": 3, "machines": 6, "tools": 1})


def test_a_replay_keeps_its_caps():
    run = rlkit.train("dqn", env=Crowd, max_items=5, iterations=1, quiet=True)
    with pytest.raises(UsageError, match="stored with max_items = 5, not 9"):
        rlkit.train("dqn", run, resume=True, max_items=9, iterations=2)
