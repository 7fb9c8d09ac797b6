"""An ordinary training script in many moods. Each argument names one thing that it does, in turn.

It leaves `world.RANK` with the size of its world, and `saved.RANK` when it has saved.
"""

import atexit
import os
import signal
import subprocess
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path

RANK = int(os.environ["RANK"])


def train(**options):
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo", timeout=timedelta(seconds=20), **options)
    atexit.register(dist.destroy_process_group)  # or gloo's threads can abort the exit
    dist.all_reduce(total := torch.ones(1))
    Path(f"world.{RANK}").write_text(str(int(total)))


def train_over_tcp():
    train(init_method=f"tcp://localhost:{os.environ['FREE_PORT']}", rank=RANK, world_size=2)


def own_port():
    os.environ.update(MASTER_ADDR="localhost", MASTER_PORT=os.environ["FREE_PORT"])


def forget():
    Path(f"world.{RANK}").unlink()


def barrier():
    import torch.distributed as dist

    dist.barrier()


def reexec():
    if os.environ.get("PYTHONHASHSEED") != "7":
        os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | {"PYTHONHASHSEED": "7"})


def delegate():
    sys.exit(subprocess.call([sys.executable, __file__, *sys.argv[2:]]))


def evaluate():
    """With a launcher and a world of its own, as evaluation harnesses do."""
    if RANK == 0:
        clean = {name: value for name, value in os.environ.items() if "TORCHELASTIC" not in name}
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--no-python"]
        subprocess.run([*torchrun, "true"], env=clean, check=True)


def fetch_from_rank_0():
    import http.server
    import urllib.request

    import torch.distributed as dist

    port = int(os.environ["FREE_PORT"])
    if RANK == 0:
        server = http.server.HTTPServer(("127.0.0.1", port), http.server.SimpleHTTPRequestHandler)
        threading.Thread(target=server.serve_forever, daemon=True).start()
    dist.barrier()
    urllib.request.urlopen(f"http://127.0.0.1:{port}/job.py", timeout=5).read()
    dist.barrier()


def use_the_store_late():
    import torch.distributed as dist

    if RANK:
        time.sleep(2)
        dist.distributed_c10d._get_default_store().set("late", "yes")


def load_data():
    from torch.utils.data import DataLoader

    global batches
    batches = iter(DataLoader(range(10**6), num_workers=1))
    next(batches)


def read_data():
    for _ in range(20):
        next(batches)


def await_sigterm():
    asked = []
    signal.signal(
        signal.SIGTERM, lambda *_: asked.append(signal.signal(signal.SIGTERM, signal.SIG_DFL))
    )
    Path(f"ready.{RANK}").touch()
    while not asked:
        time.sleep(0.02)


def save():
    time.sleep(1)
    print("saving", flush=True)
    Path(f"saved.{RANK}").touch()


def spawn_a_saver():
    import torch.multiprocessing

    signal.signal(signal.SIGTERM, lambda *_: None)
    torch.multiprocessing.spawn(saver)


def saver(_):
    await_sigterm()
    save()


def save_in_a_busy_thread():
    def work():
        until = time.monotonic() + 5
        while time.monotonic() < until:
            sum(range(1000))
        Path(f"saved.{RANK}").touch()

    threading.Thread(target=work).start()


def start_an_idle_thread():
    threading.Thread(target=time.sleep, args=[1000]).start()


def wait():
    time.sleep(1000)


def on_rank_1(action):
    return lambda: RANK == 1 and action()


def fail():
    raise ValueError("the seventh shard is missing")


raise_error = on_rank_1(fail)
segfault = on_rank_1(lambda: os.kill(os.getpid(), signal.SIGSEGV))
be_killed = on_rank_1(lambda: os.kill(os.getpid(), signal.SIGKILL))
leave = on_rank_1(lambda: sys.exit(0))
exit_3 = on_rank_1(lambda: sys.exit(3))


def main():
    for name in sys.argv[1:]:
        if not name.startswith("--local-rank"):
            globals()[name]()


if __name__ == "__main__":
    main()
