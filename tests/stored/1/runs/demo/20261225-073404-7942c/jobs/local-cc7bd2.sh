#!/bin/bash

IFS= read -r -d '' host_script <<'END_OF_HOST_SCRIPT'
export MESHCTL_RUN_DIR=$PWD
exec >>"logs/agent.$MESHCTL_HOST.log" 2>&1
cd /home/user/project || exit
exec /home/user/venv/bin/python3 -P -m meshctl.agent
END_OF_HOST_SCRIPT

# Stay until every host has gone, so that the job's end means that they all have.
trap : TERM
for host in local0 local1; do
    (
        trap : TERM
        MESHCTL_HOST=$host bash -c "$host_script" || echo $? >"hosts/$MESHCTL_JOB.$host.exit"
    ) &
done
until wait; do :; done
