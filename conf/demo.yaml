# The demo's second stage. Its warm start is set in omni_rl/engine/demo.py.
defaults:
  - config
  - override model: tiny_omni
  - override data: sounds
  - _self_

data:
  validation_size: 300
algo:
  prompts_per_step: 16
sampler:
  max_new_tokens: 16
optim:
  lr: 2.0e-4
  betas: [0.9, 0.98]
  schedule: linear
run:
  steps: 400
  eval_every: 50
  eval_at_start: true
