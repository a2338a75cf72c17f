format_version: 2
id: a4296477c25e2f0d
versions:
  omni_rl: 0.1.0
  torch: 2.13.0+cpu
  transformers: 5.19.0
  peft: 0.22.0
  datasets: 5.2.0
algo:
  plugin: grpo
  prompts_per_step: 2
  updates_per_step: 1
  group_size: 2
  baseline: mean
  normalize: true
  kl_coef: 0.0
  kl_estimator: k3
  kl_in: loss
  resample_rounds: 0
  overlong_limit: null
  overlong_buffer: 0.2
  overlong_penalty: 1.0
  lag: 0
loss:
  plugin: clipped
  clip_low: 0.2
  clip_high: 0.2
  average: tokens
  fixed_length: 1024
  entropy_coef: 0.0
  kl_gradient: unbiased
  importance_cap: null
  dual_clip: null
  ratio: token
model:
  plugin: whisper
  path: ROOT/whisper_base
  dtype: float32
  device: auto
  freeze: []
  max_image_tokens: null
  max_frame_tokens: 768
  video_fps: 2.0
  exact_merge: true
  language: null
  task: null
  window_seconds: null
data:
  plugin: asr
  path: ROOT/datasets--stored--clips/snapshots/0000000000000000000000000000000000000000/splits
  validation_size: 4
  seed: 42
  keep_apart: speakers
  validate_on_test: false
  shuffle: true
  on_bad_row: error
  max_prompt_tokens: 8192
  max_clip_seconds: 300.0
  scan_rows: true
  system: null
  chat_template_kwargs: {}
  subset: null
  train_split: train
  validation_split: null
  validation_path: null
  validation_sets: {}
  media_root: null
  encoding: utf-8
  ids: column
  group_by: null
  columns:
    start: null
    end: null
    duration: null
    system: null
    history: null
    tools: null
    id: null
    audio: null
    text: null
    language: null
  segments: true
  ignore_columns: []
  prompt: Transcribe the speech. Reply with the transcript only.
  language: null
env:
  plugin: single_turn
reward:
  wer:
    plugin: wer
    weight: 1.0
    timeout: 60.0
    on_error: error
    segmented: false
    normalizer: basic
learner:
  plugin: torch
  micro_batch_tokens: 2048
  activation_checkpointing: false
  lora:
    rank: 0
    alpha: 32.0
    audio: false
  router_replay: false
sampler:
  plugin: torch
  max_new_tokens: 1024
  temperature: 0.7
  top_p: 1.0
  top_k: null
  stop: []
  max_batch: 256
  max_prompt_batch_tokens: 32768
cluster:
  plugin: local
  nodes: 1
  workers_per_node: 1
  call_timeout: 1800.0
metric:
  wer:
    plugin: wer
    higher_is_better: false
    percent: true
    timeout: 60.0
    on_error: error
    segmented: false
    normalizer: basic
    spellings: openai/whisper-tiny
  cer:
    plugin: cer
    higher_is_better: false
    percent: true
    timeout: 60.0
    on_error: error
    segmented: false
    normalizer: basic
    spellings: openai/whisper-tiny
    spaces: true
logger: {}
optim:
  lr: 0.05
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  weight_decay: 0.01
  max_grad_norm: 1.0
  warmup_steps: 0
  warmup_from: 0.1
  schedule: linear
  decay_steps: null
  min_lr: 0.0
run:
  dir: ROOT/whisper
  steps: 2
  epochs: null
  seed: 0
  save_every: 50
  keep_last: 2
  keep_best: 1
  best_metric: null
  eval_every: 15
  eval_at_start: false
  export: true
  preflight_tolerance: null
  text_only: false
  max_bad_steps: 3
  sweep: null
