# @package _global_
# Dr. GRPO (Liu et al., 2025): no division by a group's deviation or by a reply's length.
algo:
  plugin: grpo
  kl_coef: 0
  normalize: false
loss:
  average: fixed_length
  fixed_length: ${sampler.max_new_tokens}
