"""rlkit's names for the settings of Stable-Baselines3, for error messages."""

from collections.abc import Mapping

_OF_THE_SAMPLER, _OF_THE_AGENT, _OF_THE_ALGO = "the sampler's", "the agent's", "the algo's"
_OF_THE_RUN = "the runner's"
_RATIO = "It is batch_size x gradient_steps / (train_freq x n_envs)."
_STEPS = "A function there takes the env steps so far, not progress_remaining."
_EPSILON = "It takes a schedule, such as linear:1:0.05:STEPS."

# For each SB3 name: the setting's owner in rlkit, its names (which vary by algorithm) and a caveat.
_NAMES: dict[str, tuple[str, tuple[str, ...], str]] = {
    "learning_rate": (_OF_THE_ALGO, ("lr",), _STEPS),
    "batch_size": (_OF_THE_ALGO, ("minibatch_size",), ""),
    "n_epochs": (_OF_THE_ALGO, ("epochs",), ""),
    "ent_coef": (_OF_THE_ALGO, ("entropy_coef", "temperature"), ""),
    "vf_coef": (_OF_THE_ALGO, ("value_coef",), ""),
    "clip_range_vf": (_OF_THE_ALGO, ("value_clip_range",), "It is in the units of the normalised returns."),
    "optimizer_class": (_OF_THE_ALGO, ("optimizer",), "For AdamW, weight_decay is enough."),
    "optimizer_kwargs": (_OF_THE_ALGO, ("weight_decay",), "For its other entries, pass optimizer=."),
    "normalize_advantage": (_OF_THE_ALGO, ("normalize_advantages",), ""),
    "norm_obs": (_OF_THE_ALGO, ("normalize_observations",), ""),
    "norm_reward": (_OF_THE_ALGO, ("normalize_rewards",), ""),
    "buffer_size": (_OF_THE_ALGO, ("replay_size",), ""),
    "gradient_steps": (_OF_THE_ALGO, ("replay_ratio",), _RATIO),
    "train_freq": (_OF_THE_ALGO, ("replay_ratio",), _RATIO),
    "target_update_interval": (_OF_THE_ALGO, ("target_every",), "It counts gradient steps."),
    "exploration_fraction": (_OF_THE_ALGO, ("epsilon",), _EPSILON),
    "exploration_initial_eps": (_OF_THE_ALGO, ("epsilon",), _EPSILON),
    "exploration_final_eps": (_OF_THE_ALGO, ("epsilon",), _EPSILON),
    "policy_delay": (_OF_THE_ALGO, ("policy_every",), ""),
    "target_policy_noise": (_OF_THE_ALGO, ("target_noise",), ""),
    "policy_kwargs": (_OF_THE_AGENT, ("hidden",), "Its other entries are keywords of the agent too."),
    "net_arch": (_OF_THE_AGENT, ("hidden",), "Separate widths for vf or qf are value_hidden."),
    "activation_fn": (_OF_THE_AGENT, ("activation",), ""),
    "log_std_init": (_OF_THE_AGENT, ("log_std",), ""),
    "lstm_hidden_size": (_OF_THE_AGENT, ("recurrent_size",), ""),
    "features_extractor_class": (_OF_THE_AGENT, ("encoder",), ""),
    "n_steps": (_OF_THE_SAMPLER, ("horizon", "n_step"), ""),
    "env_kwargs": (_OF_THE_SAMPLER, ("env_args",), ""),
    "wrapper_class": (_OF_THE_SAMPLER, ("preprocess",), ""),
    "vec_env_cls": (_OF_THE_RUN, ("mode",), "In Python it is the sampler's class."),
    "total_timesteps": (_OF_THE_RUN, ("steps",), ""),
    "n_timesteps": (_OF_THE_RUN, ("steps",), ""),
    "tensorboard_log": (_OF_THE_RUN, ("tensorboard",), "It is true or false."),
    "verbose": (_OF_THE_RUN, ("quiet",), "It means the opposite."),
    "eval_freq": (_OF_THE_RUN, ("eval_every_steps",), "It counts the steps of all envs."),
    "save_freq": (_OF_THE_RUN, ("checkpoint_every_steps",), "It counts the steps of all envs."),
    "n_eval_episodes": (_OF_THE_RUN, ("eval_episodes", "episodes"), ""),
    "deterministic": ("evaluation's", ("stochastic",), "It means the opposite."),
}
_NO_EQUIVALENT = (
    *("use_sde", "sde_sample_freq", "use_sde_at_warmup", "target_noise_clip"),
    *("use_rms_prop", "rms_prop_eps", "ortho_init", "optimize_memory_usage", "stats_window_size"),
    *("replay_buffer_class", "replay_buffer_kwargs", "rollout_buffer_class", "rollout_buffer_kwargs"),
)


def explain(name: str, options: Mapping[str, str]) -> str | None:
    """Returns a hint if `name` is a Stable-Baselines3 setting, and otherwise None.

    `options` maps each setting that is valid here to its spelling.
    """
    if name in _NO_EQUIVALENT:
        return "rlkit has no such setting as Stable-Baselines3's. Leave it out."
    if name not in _NAMES:
        return None
    owner, equivalents, caveat = _NAMES[name]
    spelling = next((options[each] for each in equivalents if each in options), None)
    answer = f"Did you mean {spelling!r}?" if spelling else f"In rlkit it is {owner} {equivalents[0]!r}."
    return f"That is Stable-Baselines3's name. {answer} {caveat}".rstrip()
