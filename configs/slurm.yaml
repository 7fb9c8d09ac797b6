# Two replica groups of two hosts each. RDMA is used if the hosts have it, and TCP if not.
name: demo-slurm
allocator: slurm
mesh:
  replicas: 2
  hosts_per_replica: 2
slurm:                # any of sbatch's long options
  time: 00:30:00
  cpus_per_task: 2    # for each host
trainer:
  command: python -m meshctl.train.starter --checkpoints {run_dir}/checkpoints
