"""DQN on Pong, in serial or async mode. Needs the `pixels` and `compress` extras.

With no arguments it takes 4,000 steps in each mode, to show their speed. These settings need millions, and a
GPU: python examples/dqn_pong.py async 5e6. On a CPU, use: rlkit train dqn --preset pong-cpu
"""

import sys

import rlkit


def main() -> None:
    if sys.argv[1:]:
        rlkit.train("dqn", preset="pong", mode=sys.argv[1], steps=float(sys.argv[2]))
        return
    for mode in ("serial", "async"):
        # The replay ratio is the same in both, since the side that is ahead waits.
        rlkit.train(
            "dqn",
            preset="pong",
            mode=mode,
            steps=4_000,
            algo={"learning_starts": 1_000, "replay_size": 10_000},
        )


if __name__ == "__main__":
    main()
