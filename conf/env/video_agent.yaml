# @package _global_
# A text-only master questions a long video through two served models. It brings its own reward.
defaults:
  - override /reward: []
