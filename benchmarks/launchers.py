"""One training of three workers and a spare, under each launcher's best settings that we know."""

import sys
import textwrap

import yaml

from benchmarks.figures import PEERS, peer_beside
from tests.site import ROOT

WORKERS = 3
NAMES = ("meshctl", "torchrun", "ft_launcher")

_ELASTIC = "--max-restarts=99 --monitor-interval=0.1 --nproc-per-node=1"
_LAUNCHERS = {
    "torchrun": f"""
        export TORCHELASTIC_ENABLE_FILE_TIMER=1
        launch="bash $own_tmp $python -m torch.distributed.run {_ELASTIC}"
        """,
    "ft_launcher": f"""
        export PYTHONPATH=$peers/nvrx
        launch="bash $own_tmp $python $peers/nvrx/bin/ft_launcher {_ELASTIC}
          --workers-stop-timeout=1 --ft-rank-section-timeouts=work:5
          --ft-workload-check-interval=0.1 --ft-enable-nic-monitor=false
          --ignore-missing-fault-tol-cfg"
        """,
}
_RENDEZVOUS = f"""--nnodes={WORKERS} --rdzv-backend=c10d --rdzv-endpoint=$(hostname):29500 \\
          --rdzv-conf=keep_alive_interval=1,keep_alive_max_attempt=3,last_call_timeout=1 \\
          --rdzv-id=$SLURM_JOB_ID"""
# A launcher whose node is down gets the one that is left over.
_EACH_IN_A_LOOP = f"""
        for n in $(seq {WORKERS}); do
          while true; do REPLICA_GROUP_ID=$n srun -N1 -n1 --exclusive $launch $join $script; done &
        done
        wait
        """
_LIGHTHOUSE = """
        $(dirname $python)/torchft_lighthouse --bind=0.0.0.0:29510 --min_replicas=1 \\
          --heartbeat_timeout_ms=1000 --join_timeout_ms=1000 --quorum_tick_ms=20 \\
          2> /dev/null &  # it would stand still with the disk that it logs to
        export TORCHFT_LIGHTHOUSE=http://$(hostname):29510 RUST_LOG=warn
        join="--rdzv-backend=c10d --rdzv-endpoint=localhost:0"
        """
_LAYOUTS = {
    # With a node waiting in its rendezvous, torchrun restarts for ever after the first failure.
    ("torchrun", "ddp"): f'\n        join="{_RENDEZVOUS}"{_EACH_IN_A_LOOP}',
    # The node that is left over waits in the rendezvous.
    ("ft_launcher", "ddp"): f"""
        srun --no-kill --kill-on-bad-exit=0 --wait=0 $launch {_RENDEZVOUS} $script
        """,
    ("torchrun", "torchft"): _LIGHTHOUSE + _EACH_IN_A_LOOP,
    ("ft_launcher", "torchft"): _LIGHTHOUSE + _EACH_IN_A_LOOP,
}


def start(site, launcher, kind, records):
    """Returns the settings, as they were given. Checkpoints and output go to `site.home`."""
    program = site.lab.exported(ROOT) / "benchmarks/programs/goodput_job.py"
    script = [*map(str, (program, kind, launcher, records, site.home / "checkpoint.pt"))]
    if launcher == "meshctl":
        return _start_meshctl(site, kind, script)
    peer_beside("nvrx", sys.executable)
    # The lab's nodes share /tmp and their process ids, by which the launchers name their sockets.
    own_tmp = site.write("own-tmp.sh", f'TMPDIR=$(mktemp -d -p {site.folder}) exec "$@"')
    head = f"""\
        #!/bin/bash
        #SBATCH --nodes={WORKERS + 1} --time=60 --no-kill --no-requeue --output={site.home}/%j.out
        python={site.python} peers={site.lab.exported(PEERS)} script="{" ".join(script)}"
        own_tmp={own_tmp}
        export OMP_NUM_THREADS=1 TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1"""
    text = "".join(map(textwrap.dedent, (head, _LAUNCHERS[launcher], _LAYOUTS[launcher, kind])))
    path = site.write("job.sbatch", text)
    job = site.run("sbatch", "--parsable", path).stdout.strip()
    site.run("sbatch", f"--dependency=afterany:{job}", path)
    return text


def head_hosts(site, launcher):
    """Those that coordinate. The peers cannot outlive theirs, so they are spared in every run."""
    if launcher == "meshctl":
        latest = (site.events(kind)[-1:] for kind in ("supervisor_started", "lighthouse_started"))
        return {event["host"] for events in latest for event in events}
    return set(site.run("squeue", "-ht", "running", "-o", "%B").stdout.split())


def _start_meshctl(site, kind, script):
    shape = {"replicas" if kind == "torchft" else "hosts_per_replica": WORKERS}
    timeouts = {"host_timeout": 5, "hang_timeout": 5, "checkpoint_time": 5}
    sections = {
        "mesh": {**shape, "spares": 1},
        "slurm": {"time": 60},
        "recovery": {**timeouts, "stragglers": "replace", "resubmit": 1, "overlap": 35},
        "trainer": {"command": ["python", *script]},
    }
    site.cli("up", site.config(**sections), "--detach")
    return yaml.safe_dump(sections, default_flow_style=None)
