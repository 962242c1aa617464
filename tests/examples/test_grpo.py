from statistics import mean

from examples.grpo import train


def test_grpo_raises_the_reward():
    rewards = list(train())
    assert mean(rewards[:3]) < 0.2
    assert mean(rewards[-3:]) > 0.5
