allocator: slurm
mesh: {replicas: 2, procs_per_host: 2}
slurm: {time: 30m, cpus_per_task: 2}
setup: [source .venv/bin/activate]
trainer:
  command: >
    python train_titan.py --job.config_file titan.toml --job.dump_folder {run_dir}
    --fault_tolerance.replica_id {replica} --fault_tolerance.group_size {replicas}
