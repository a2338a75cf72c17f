# A site with environment modules and a shared virtual environment. Copy it, and fill in your own.
defaults: [slurm]

account: my_account
partition: gpu
mem_per_gpu: 120G
setup:
  - module load cuda
  - export HF_HOME=$SCRATCH/huggingface
