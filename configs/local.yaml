# Two replica groups on this machine. It needs no SLURM, GPU or RDMA device.
name: demo
mesh:
  replicas: 2
trainer:
  command: python -m meshctl.train.starter --checkpoints {run_dir}/checkpoints
