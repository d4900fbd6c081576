"""Tune DQN's learning rate on CartPole with Ray Tune's ASHA. Needs the `ray` extra.

Stop it with Ctrl-C and run it again: it goes on from its checkpoints. Delete runs/ray_tune to start afresh.
"""

from pathlib import Path

from ray import tune

import rlkit
from rlkit.experiments.ray_tune import Trainable

ITERATIONS = 22
FOLDER = Path("runs/ray_tune").absolute()


def main() -> None:
    rlkit.start_ray()  # on loopback; or pass a cluster's address
    # The keys are those of a run's config.toml.
    space = {
        "algorithm": "dqn",
        "preset": "cartpole",
        "steps_per_iteration": 1_000,
        "algo": {"lr": tune.grid_search([1e-5, 3e-4, 1e-3, 3e-3]), "replay_size": 50_000},
    }
    if tune.Tuner.can_restore(FOLDER):
        tuner = tune.Tuner.restore(str(FOLDER), Trainable, param_space=space, resume_errored=True)
    else:
        scheduler = tune.schedulers.ASHAScheduler(max_t=ITERATIONS, grace_period=10, reduction_factor=2)
        tuner = tune.Tuner(
            Trainable,
            param_space=space,
            tune_config=tune.TuneConfig(metric="return_mean", mode="max", scheduler=scheduler),
            run_config=tune.RunConfig(
                name=FOLDER.name,
                storage_path=str(FOLDER.parent),
                stop={"training_iteration": ITERATIONS},
                checkpoint_config=tune.CheckpointConfig(checkpoint_frequency=5, checkpoint_at_end=True),
                verbose=1,
            ),
        )
    best = tuner.fit().get_best_result("return_mean", "max")

    mean = rlkit.evaluate(rlkit.load_policy(best.checkpoint.path), "CartPole-v1", 20).return_mean
    print(f"Mean return of the best trial, with lr={best.config['algo']['lr']}: {mean:.1f}")


if __name__ == "__main__":
    main()
