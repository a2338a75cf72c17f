# @package _global_
# Adapts whisper-tiny to English speech that has no transcripts, on a CPU. Give a folder of clips as
# `data.path`.
defaults:
  - override /model: whisper
  - override /data: asr
  - override /reward: [listener, consensus, fluency, punctuation]

model:
  path: openai/whisper-tiny
  window_seconds: 30
data:
  cut_seconds: ${oc.select:model.window_seconds,30} # `model=auto` has no such key
  validation_size: 24 # a count, so that a larger folder takes no longer to validate
reward:
  fluency:
    weight: 0.3
  punctuation:
    path: ${model.path}
    revision: ${model.revision}
    weight: 0.2
algo:
  prompts_per_step: 4
  group_size: 16 # the encoder's cost is the same for any size
  kl_coef: 0
sampler:
  temperature: 0.7
learner:
  micro_batch_tokens: 2048 # one clip and its replies, which bounds the memory
optim:
  lr: 2e-5
  warmup_steps: 5
  schedule: linear
run:
  steps: 60
  epochs: 2 # a small folder ends sooner
  eval_every: 30
eval:
  split: full # otherwise `eval` and `score` would take only `data.validation_size` of the rows
