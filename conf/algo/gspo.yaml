# @package _global_
# GSPO (Zheng et al., 2025): one ratio for each reply, clipped tightly.
algo:
  plugin: grpo
  kl_coef: 0
loss:
  ratio: sequence
  average: sequences
  clip_low: 3.0e-4
  clip_high: 4.0e-4
