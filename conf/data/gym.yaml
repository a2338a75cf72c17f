# @package _global_
# NeMo Gym's JSON Lines rows.
defaults:
  - override /env: nemo_gym

data:
  max_prompt_tokens: 15000
