# @package _global_
# CISPO (MiniMax, 2025): clips each token's weight rather than its update.
defaults:
  - override /loss: cispo

algo:
  plugin: grpo
  kl_coef: 0
