defaults:
  - config
  - override model: tiny_omni
  - override data: sounds
  - _self_

data:
  validation_size: 300
