# Slurm, in jobs of four hours that requeue themselves until the run is done.
defaults: [submitit_slurm]

timeout_min: 240
max_num_timeout: 100
