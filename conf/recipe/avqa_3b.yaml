# @package _global_
# GRPO on AVQA with Qwen2.5-Omni-3B, after R1-AQA. 8 GPUs.
defaults:
  - override /model: qwen2_5_omni_3b
  - override /data: avqa
  - override /learner: megatron
  - override /sampler: vllm
  - override /cluster: ray

algo:
  prompts_per_step: 8
  updates_per_step: 2
  baseline: leave_one_out
loss:
  importance_cap: null
data:
  validation_size: 32
sampler:
  context_length: 2048
run:
  steps: 200
  epochs: 1
  seed: 42
  save_every: 100
  keep_best: 10
  eval_at_start: false
