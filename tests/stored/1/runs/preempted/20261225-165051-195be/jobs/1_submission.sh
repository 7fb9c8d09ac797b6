#!/bin/bash

# Parameters
#SBATCH --exclusive
#SBATCH --job-name=preempted
#SBATCH --no-kill
#SBATCH --no-requeue
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --open-mode=append
#SBATCH --output=jobs/%j.out

# command
export SUBMITIT_EXECUTOR=slurm
export MESHCTL_JOB=$SLURM_JOB_ID
IFS= read -r -d '' host_script <<'END_OF_HOST_SCRIPT'
export MESHCTL_HOST=$SLURMD_NODENAME
export MESHCTL_RUN_DIR=$PWD
exec >>"logs/agent.$MESHCTL_HOST.log" 2>&1
cd /home/lab/project || exit
exec /home/lab/venv/bin/python -u -P -m meshctl.agent
END_OF_HOST_SCRIPT

# A step dies as a whole when one of its nodes reboots, so each node gets its own,
# up to 128 steps. A step that had come up is started again if it fails.
step() {
    local IFS=, tries status host
    for ((tries = 0; tries < 100; tries++)); do
        srun --overlap --kill-on-bad-exit=0 --wait=0 --no-kill --export=ALL \
            --cpu-bind=none --mpi=none --input=none \
            --nodes=$# --ntasks=$# --ntasks-per-node=1 --nodelist="$*" \
            bash -c "$host_script" && return
        status=$?
        for host; do echo "$status" >"hosts/$MESHCTL_JOB.$host.exit"; done
        [[ -e hosts/$MESHCTL_JOB.$1.json && ! -e ended ]] || return
        sleep 10
    done
}

hosts=($(scontrol show hostnames "$SLURM_JOB_NODELIST"))
size=$(((${#hosts[@]} + 127) / 128))
for ((first = 0; first < ${#hosts[@]}; first += size)); do
    step "${hosts[@]:first:size}" &
done
wait
