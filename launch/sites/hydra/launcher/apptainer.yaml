# A site that runs containers with Apptainer. The image has omni_rl, and run.dir is under the mount.
defaults: [slurm]

account: my_account
partition: gpu
mem_per_gpu: 120G
python: apptainer exec --nv --bind /shared /shared/images/omni-rl.sif python
