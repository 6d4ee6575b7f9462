"""What a trainer imports to get rewards from `abreast serve --reward`."""

from abreast.rewards.client import RewardClient
from abreast.rewards.trainers import trl_reward, verl_reward

__all__ = ["RewardClient", "trl_reward", "verl_reward"]
