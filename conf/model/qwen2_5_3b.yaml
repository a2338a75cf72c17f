# Qwen2.5-3B-Instruct, for text alone.
plugin: auto
path: Qwen/Qwen2.5-3B-Instruct
