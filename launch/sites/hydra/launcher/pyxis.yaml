# A site that runs containers with Pyxis. The image has omni_rl, and run.dir is under the mount.
defaults: [slurm]

account: my_account
partition: batch
additional_parameters: { exclusive: true, mem: 0 }
srun_args:
  - --container-image=/shared/images/omni-rl.sqsh
  - --container-mounts=/shared:/shared
  - --container-workdir=${oc.env:PWD,/shared}
python: python
