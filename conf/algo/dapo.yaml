# @package _global_
# DAPO (Yu et al., 2025): a higher upper clip, dynamic sampling, a soft length limit, no KL.
algo:
  plugin: grpo
  kl_coef: 0
  resample_rounds: 9
  overlong_limit: ${sampler.max_new_tokens}
loss:
  clip_high: 0.28
