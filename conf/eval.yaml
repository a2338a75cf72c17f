defaults:
  - config
  - _self_

sampler:
  temperature: 0
