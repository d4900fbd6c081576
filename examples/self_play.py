"""Learn tic-tac-toe by self-play, and rate the policy in an arena. It needs: pip install pettingzoo pygame-ce

Afterwards, play against it with: rlkit play RUN --human
"""

import sys

import rlkit

ENV = "pettingzoo.classic.tictactoe_v3:env"


def centre_first(observation, mask, generator):
    return 4 if mask[4] else generator.choice(mask.nonzero()[0])


def main() -> None:
    run = rlkit.train("ppo", env=ENV, opponent="league", steps=200_000, seed=0)
    players = {"policy": rlkit.load_policy(run), "centre first": centre_first, "random": "random"}
    results = rlkit.arena(players, ENV, games=200)
    for pair in results["pairs"]:
        print("{first} against {second}: {wins} wins, {draws} draws and {losses} losses".format(**pair))
    print({name: round(stats["rating"]) for name, stats in results["ratings"].items()})
    if next(iter(results["ratings"])) != "policy":
        sys.exit("The agent did not learn.")


if __name__ == "__main__":
    main()
