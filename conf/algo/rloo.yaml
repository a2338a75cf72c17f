# @package _global_
# RLOO (Ahmadian et al., 2024): a reply is one action, judged against the others; KL in the reward.
algo:
  plugin: grpo
  baseline: leave_one_out
  normalize: false
  kl_in: reward
  kl_estimator: k1
loss:
  average: fixed_length
  fixed_length: 1
