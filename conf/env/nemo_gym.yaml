# @package _global_
# NeMo Gym's environments. They bring their own rewards.
defaults:
  - override /reward: []
