# @package _global_
# The thinker of Qwen2.5-Omni-3B, on 8 GPUs.
defaults:
  - override /learner: megatron
  - override /sampler: vllm
  - override /cluster: ray

model:
  plugin: auto
  path: Qwen/Qwen2.5-Omni-3B
sampler:
  memory_share: 0.6
cluster:
  workers_per_node: 8
