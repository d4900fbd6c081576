"""Train PPO on Taxi with its action masks, then load the policy and test it."""

import sys

import gymnasium

from rlkit import PPO, ActorCriticAgent, Runner, SerialSampler, load_policy

STEPS = 300_000
EPISODES = 1_000
GOOD_RETURN = 7.5  # the best possible mean is 7.93


def main() -> None:
    # Taxi gives its masks in info["action_mask"], and the sampler finds them there.
    sampler = SerialSampler("Taxi-v4", n_envs=8, horizon=128, seed=0)
    agent = ActorCriticAgent(sampler.spec, seed=0)
    algo = PPO(agent, planned_steps=STEPS)  # the learning rate falls over these
    runner = Runner(sampler, agent, algo)  # writes to a fresh folder under runs/
    runner.train(steps=STEPS)

    # A trained policy needs no sampler or algo. `rlkit.evaluate` would run this loop for you.
    policy = load_policy(runner.run_dir)
    env = gymnasium.make("Taxi-v4")
    total_reward = illegal_actions = 0
    for episode in range(EPISODES):
        observation, info = env.reset(seed=episode)
        policy.reset()
        done = False
        while not done:
            action = policy.act(observation, mask=info["action_mask"])
            illegal_actions += not info["action_mask"][action]
            observation, reward, terminated, truncated, info = env.step(action)
            total_reward += reward
            done = terminated or truncated

    mean_return = total_reward / EPISODES
    print(f"Mean return over {EPISODES:,} episodes: {mean_return:.2f}. Illegal actions: {illegal_actions}.")
    if mean_return < GOOD_RETURN or illegal_actions:
        sys.exit(f"The agent did not learn: it needs at least {GOOD_RETURN}, and no illegal action.")


if __name__ == "__main__":
    main()
