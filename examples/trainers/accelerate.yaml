allocator: slurm
mesh: {hosts_per_replica: 2, procs_per_host: 2}
slurm: {time: 30m, cpus_per_task: 2}
setup: [source .venv/bin/activate]
trainer:
  command: python train_accelerate.py {run_dir}/checkpoints
