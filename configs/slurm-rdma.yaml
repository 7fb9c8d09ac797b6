# A GPU job that refuses to train without a proven RDMA fabric, and has a spare host.
name: demo-rdma
allocator: slurm
mesh:
  replicas: 2
  hosts_per_replica: 2
  spares: 1
slurm:
  partition: ${PARTITION:-gpu}
  time: 12:00:00
  gpus_per_node: 8
  exclusive: true
  mem: 0              # all of it
rdma:
  mode: require
  # min_gbps: 350     # unset, each link is judged against the others
trainer:
  command: python -m meshctl.train.starter --steps 100000 --checkpoints {run_dir}/checkpoints
  env:
    NCCL_DEBUG: WARN
recovery:
  hang_timeout: 5m
  resubmit: 2         # carry on after the time limit, twice
