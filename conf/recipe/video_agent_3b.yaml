# @package _global_
# LongVideoAgent's quick start: LoRA on Qwen2.5-3B-Instruct as the master, on one GPU.
defaults:
  - override /data: long_tvqa
  - override /model: qwen2_5_3b

algo:
  prompts_per_step: 16
  updates_per_step: 2
  kl_coef: 0.001
loss:
  dual_clip: 3
  kl_gradient: direct
env:
  cache: runs/video-agent-cache
learner:
  activation_checkpointing: true
  micro_batch_tokens: 16384
  lora:
    rank: 128
    alpha: 64
sampler:
  max_new_tokens: 1500
optim:
  lr: 5e-6
  warmup_steps: 40
  warmup_from: 0
run:
  steps: 401
  epochs: 1
  save_every: 25
  eval_every: 0
  eval_at_start: false
