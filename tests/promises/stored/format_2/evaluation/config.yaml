format_version: 2
versions:
  omni_rl: 0.1.0
  torch: 2.13.0+cpu
  transformers: 5.19.0
  peft: 0.22.0
  datasets: 5.2.0
model:
  plugin: auto
  path: ROOT/whisper/model
  dtype: auto
  device: auto
  freeze: []
  max_image_tokens: null
  max_frame_tokens: 768
  video_fps: 2.0
  exact_merge: true
data:
  plugin: asr
  path: ROOT/datasets--stored--clips/snapshots/0000000000000000000000000000000000000000/splits/test.jsonl
  validation_size: 0.05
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
sampler:
  plugin: torch
  max_new_tokens: 3
  temperature: 0.0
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
eval:
  split: auto
  by: null
  samples: 1
  silent: true
  limit: null
  concurrency: 64
  trained_rows: false
run:
  dir: evaluation
  seed: 0
