"""PPO's and A2C's steps a second beside a peer's, on the same work. Run it on an idle machine.

Each trainer has a fresh process, and they take turns. Stable-Baselines3 gets the fastest of its thread counts
and vector env classes. rlkit keeps its default checks, normalisers, logging and start of capture.
"""

from functools import partial

import gymnasium
import tyro

from timing import Clock, Method, Trainer, fastest, print_comparisons
from trainers import keep_jax_on_the_cpu, mode_options, thread_counts, train_rlkit, train_sb3
from works import EPOCHS, WORKS, Work, make_env

# rejax runs at least this many steps in each compiled call, so that Python costs it nothing.
REJAX_STEPS_A_CALL = 2**13


def run_rlkit(work: Work, algorithm: str, mode: str, clock: Clock, seed: int) -> None:
    import rlkit
    from user_encoders import for_rlkit
    from user_loss import Decayed

    kind, options, network = mode_options(mode)
    network |= {} if work.pixels else {"hidden": work.hidden, "activation": work.activation}
    network |= {"encoder": partial(for_rlkit, work.encoder)} if work.encoder else {}
    network |= {"recurrent": "lstm", "recurrent_size": work.lstm} if work.lstm else {}
    settings = {"lr": work.lr, "gamma": work.gamma, "entropy_coef": work.entropy}
    settings |= {} if algorithm == "A2C" else {"epochs": EPOCHS, "minibatch_size": work.minibatch}
    env = work.env if work.vectorized else partial(make_env, work)
    env = work.tensor_env if kind is rlkit.DeviceSampler else env
    with kind(env, work.n_envs, work.horizon, seed=seed, vectorized=work.vectorized, **options) as sampler:
        agent = rlkit.ActorCriticAgent(sampler.spec, seed=seed, **network)
        algo = {"PPO": rlkit.PPO, "A2C": rlkit.A2C, "Decayed": Decayed}[algorithm](agent, **settings)
        train_rlkit(clock, sampler, algo)


class MaskMethod(gymnasium.Wrapper):
    """Hands MaskablePPO the mask that the env has already worked out."""

    def reset(self, **options):
        observation, self.info = self.env.reset(**options)
        return observation, self.info

    def step(self, action):
        result = self.env.step(action)
        self.info = result[4]
        return result

    def action_masks(self):
        return self.info["action_mask"]


def make_peer_env(work: Work) -> gymnasium.Env:
    return MaskMethod(make_env(work)) if work.masked else make_env(work)


def sb3_algorithm(work: Work) -> str:
    return "MaskablePPO" if work.masked else "RecurrentPPO" if work.lstm else work.algorithm


def run_sb3(work: Work, threads: int, vec_env: str, clock: Clock, seed: int) -> None:
    import sb3_contrib
    import stable_baselines3
    import torch
    from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecMonitor

    from user_encoders import for_sb3

    torch.set_num_threads(threads)
    # Forked, or each env's process would take seconds to import torch.
    kinds = {"DummyVecEnv": DummyVecEnv, "SubprocVecEnv": partial(SubprocVecEnv, start_method="fork")}
    envs = VecMonitor(kinds[vec_env]([partial(make_peer_env, work)] * work.n_envs))
    policy = "MultiInputPolicy" if isinstance(envs.observation_space, gymnasium.spaces.Dict) else "MlpPolicy"
    activation = {"tanh": torch.nn.Tanh, "relu": torch.nn.ReLU}[work.activation]
    network = {"net_arch": list(work.hidden), "activation_fn": activation}
    if work.encoder:
        network |= {"features_extractor_class": for_sb3, "features_extractor_kwargs": {"name": work.encoder}}
    if work.lstm:
        policy = "MlpLstmPolicy"
        network |= {"lstm_hidden_size": work.lstm, "shared_lstm": True, "enable_critic_lstm": False}
    settings = {"learning_rate": work.lr, "gamma": work.gamma, "ent_coef": work.entropy, "seed": seed}
    if work.algorithm == "A2C":
        settings |= {"use_rms_prop": False, "gae_lambda": 0.95, "normalize_advantage": True}
    else:
        settings |= {"n_epochs": EPOCHS, "batch_size": work.minibatch}
    kind = getattr(sb3_contrib if work.masked or work.lstm else stable_baselines3, sb3_algorithm(work))
    policy = "CnnPolicy" if work.pixels else policy
    train_sb3(clock, kind, policy, envs, n_steps=work.horizon, policy_kwargs=network, **settings)


def run_rejax(work: Work, clock: Clock, seed: int) -> None:
    """On gymnax's version of the env, which is compiled in."""
    keep_jax_on_the_cpu()
    import jax
    import rejax
    from gymnax.wrappers.purerl import LogWrapper

    class WithReturns(LogWrapper):
        def __deepcopy__(self, _):  # rejax copies its env, which gymnax's wrappers do not survive
            return self

    batch = work.n_envs * work.horizon
    algo = rejax.PPO.create(
        env=work.env,
        agent_kwargs={"hidden_layer_sizes": work.hidden, "activation": work.activation},
        num_envs=work.n_envs,
        num_steps=work.horizon,
        num_epochs=EPOCHS,
        num_minibatches=batch // work.minibatch,
        learning_rate=work.lr,
        gamma=work.gamma,
        ent_coef=work.entropy,
        max_grad_norm=0.5,
    )
    algo = algo.replace(env=WithReturns(algo.env))

    def train(state):
        iterations = max(1, REJAX_STEPS_A_CALL // batch)
        state = jax.lax.fori_loop(0, iterations, lambda _, state: algo.train_iteration(state), state)
        return state, state.env_state.returned_episode_returns.mean()

    state = algo.init_state(jax.random.PRNGKey(seed))
    clock.ready()
    # The first state has some integers where later ones have floats, which would mean compiling twice.
    state = jax.tree.map(
        lambda x, like: jax.numpy.array(x, like.dtype), state, jax.eval_shape(train, state)[0]
    )
    compiled, is_done = jax.jit(train).lower(state).compile(), False
    while not is_done:
        state, mean_return = compiled(state)
        is_done = clock.tick(int(state.global_step), float(mean_return))


def peer_settings(work: Work) -> dict[str, Trainer]:
    if work.peer == "stock":
        return {"rlkit serial, stock PPO": partial(run_rlkit, work, "PPO", "serial")}
    if work.peer == "rejax":
        return {"rejax": partial(run_rejax, work)}
    return {
        f"SB3 {sb3_algorithm(work)}, {vec_env}, threads={threads}": partial(run_sb3, work, threads, vec_env)
        for vec_env in ("DummyVecEnv", "SubprocVecEnv")
        for threads in (thread_counts()[-1:] if work.pixels else thread_counts())
    }


def main(
    works: tuple[tyro.extras.literal_type_from_choices(WORKS), ...] = tuple(WORKS),
    modes: tuple[str, ...] = (),
    method: tyro.conf.OmitArgPrefixes[Method] = Method(),  # noqa: B008
) -> None:
    """Print a Markdown table of medians.

    Args:
        modes: rlkit's, such as serial or "async workers=2". Default: each work's own.
    """

    def comparison(name: str) -> tuple[str, float, dict[str, Trainer]]:
        work = WORKS[name]
        own = {
            f"rlkit {mode}": partial(run_rlkit, work, work.algorithm, mode) for mode in modes or work.modes
        }
        return name, work.target, fastest(peer_settings(work), method) | own

    print_comparisons(map(comparison, works), method)


if __name__ == "__main__":
    tyro.cli(main)
