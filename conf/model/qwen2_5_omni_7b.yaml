# @package _global_
# The thinker of Qwen2.5-Omni-7B, on 8 GPUs.
defaults:
  - override /learner: megatron
  - override /sampler: vllm
  - override /cluster: ray

model:
  plugin: auto
  path: Qwen/Qwen2.5-Omni-7B
learner:
  tensor_parallel: 4
sampler:
  tensor_parallel: 2
  memory_share: 0.55
cluster:
  workers_per_node: 8
