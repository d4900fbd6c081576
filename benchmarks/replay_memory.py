"""The memory and the training speed of DQN on Pong with a full replay, plain and compressed.

Each runs in a process of its own, and both get the same real steps of random play. They then take turns to
train, so that the machine's noise falls on both. Run it on an idle machine with 10 GiB free.
"""

import multiprocessing
import statistics
import time

import psutil
import torch
import tyro

import rlkit

ENV = {"env": "ALE/Pong-v5", "n_envs": 8, "horizon": 16, "preprocess": "atari"}


def learner(connection, size: int, compress: bool) -> None:
    sampler = rlkit.SerialSampler(**ENV, seed=1)
    agent = rlkit.QAgent(sampler.spec, seed=0)
    settings = {"minibatch_size": 32, "replay_ratio": 8, "n_step": 3, "learning_starts": 0}
    # Any capture falls into the first round, which does not count.
    algo = rlkit.DQN(agent, replay_size=size, compress=compress, compile=True, **settings)
    while batch := connection.recv():
        algo.replay.append(batch)
    while connection.recv():
        steps, started = sampler.steps, time.perf_counter()
        for _ in range(3):
            algo.update(sampler.collect(agent))
        rate = (sampler.steps - steps) / (time.perf_counter() - started)
        connection.send((rate, len(algo.replay), psutil.Process().memory_info().rss / 2**30))


def main(size: int = 1_000_000, rounds: int = 5) -> None:
    context, links = multiprocessing.get_context("spawn"), {}
    for compress in (False, True):
        links[compress], theirs = context.Pipe()
        context.Process(target=learner, args=(theirs, size, compress), daemon=True).start()
    # ALE's own vector env gives the same frames faster. The agent acts at random, so it need not see.
    with rlkit.SerialSampler("ALE/Pong-v5", 8, 16, vectorized=True, seed=0) as sampler:
        agent = rlkit.QAgent(sampler.spec, encoder=Blind, hidden=[1])
        while sampler.steps < 1.02 * size:
            batch = sampler.collect(agent)
            for link in links.values():
                link.send(batch)
    results = {compress: [] for compress in links}
    for link in links.values():
        link.send(None)
    for _ in range(1 + rounds):
        for compress, link in links.items():
            link.send(True)
            results[compress].append(link.recv())
    for link in links.values():
        link.send(None)
    print("| Replay | Steps held | The whole process, GiB | Training, steps/s |\n|---|---|---|---|")
    for compress, (_, *timed) in results.items():
        rate, (_, held, gib) = statistics.median(each[0] for each in timed), timed[-1]
        print(f"| {'compressed' if compress else 'plain'} | {held:,} | {gib:.2f} | {rate:.0f} |")


class Blind(torch.nn.Module):
    def __init__(self, spec) -> None:
        super().__init__()

    def forward(self, images):
        return images[:, 0, 0, :1]


if __name__ == "__main__":
    tyro.cli(main)
