"""The learner on megatron-core: tensor, pipeline, expert and sequence parallelism."""
