"""The config as frozen data. A field's annotation holds its help text and how to read it."""

from typing import Annotated, Literal

from msgspec import Struct, field

from meshctl.config import sbatch_options, values

PLAN_VERSION = 1

Seconds = Annotated[float, values.duration]
Count = Annotated[int, values.count]
Positive = Annotated[int, values.positive]


class Section(Struct, frozen=True, kw_only=True):
    pass


class MeshConfig(Section, frozen=True):
    replicas: Annotated[Positive, "torchft replica groups"] = 1
    hosts_per_replica: Annotated[Positive, "hosts in each replica group"] = 1
    procs_per_host: Annotated[
        int | None, values.positive_or_auto, "workers on each host; auto: one per GPU, else 1"
    ] = None
    spares: Annotated[Count, "checked hosts that stand by"] = 0


class SlurmConfig(Section, frozen=True):
    jobs: Annotated[Literal["single", "per-replica"], "one job, or one for each replica"] = "single"
    allocation: Annotated[
        str, values.allocation, "new, current (the surrounding job), or a running job's id"
    ] = "new"
    extra: Annotated[tuple[str, ...], "further sbatch options, each as --name=value"] = ()
    srun: Annotated[tuple[str, ...], "options for srun, each as --name=value"] = ()
    options: dict[str, str | bool] = field(default_factory=dict)  # the other keys, and `extra`


class RdmaConfig(Section, frozen=True):
    mode: Annotated[
        Literal["auto", "require", "off"], "auto falls back to TCP; MESHCTL_RDMA overrides"
    ] = "auto"
    devices: Annotated[str | None, values.device_filter, "ports, in NCCL_IB_HCA's syntax"] = None
    min_gbps: Annotated[
        float | None, values.gbps, "slowest link that passes; unset: judged against the others"
    ] = None


class HealthConfig(Section, frozen=True):
    command: Annotated[tuple[str, ...], "run on each host at every check; non-zero fails it"] = ()
    paths: Annotated[tuple[str, ...], values.path, "must answer on each host, and have room"] = ()
    gpu_test: Annotated[bool, "a few seconds of arithmetic and memory patterns on each GPU"] = True
    collective: Annotated[
        Literal["auto", "on", "off"], "a real all_reduce; auto: where there are GPUs"
    ] = "auto"


class TrainerConfig(Section, frozen=True):
    command: Annotated[tuple[str, ...], "a string or a list, run once for each worker"]
    env: Annotated[dict[str, str], "variables for the workers"] = field(default_factory=dict)
    workdir: Annotated[str, "relative to the config's folder"] = "."
    backend: Annotated[
        Literal["auto", "nccl", "gloo", "mpi", "ucc"], "given to workers as MESHCTL_BACKEND"
    ] = "auto"
    warm_start: Annotated[bool, "fork Python workers from a process that has imported torch"] = True
    snapshot: Annotated[bool, "run a copy of the code, frozen at submission"] = False
    bind_numa: Annotated[bool, "keep each worker on the CPUs next to its GPU"] = True


class ContainerConfig(Section, frozen=True):
    image: Annotated[str, "a .sif, a folder, a .sqsh, or a registry's name for one"]
    runtime: Annotated[Literal["auto", "apptainer", "pyxis"], "auto goes by the image"] = "auto"
    mounts: Annotated[tuple[str, ...], "each /path, /path:/inside or /path:/inside:ro"] = ()
    python: Annotated[str, "the interpreter inside"] = "python3"


class RecoveryConfig(Section, frozen=True):
    max_restarts: Annotated[
        Count, "restarts of one replica, without progress between, before the run fails"
    ] = 10
    host_timeout: Annotated[Seconds, "silence after which a host is lost"] = 10.0
    hang_timeout: Annotated[
        float | None, values.duration_or_off, "time without a step before a worker is hung; or off"
    ] = 600.0
    start_timeout: Annotated[Seconds, "time for a host to run `setup` and start its agent"] = 300.0
    replace_timeout: Annotated[Seconds, "wait for new hosts when too few are left"] = 1800.0
    checkpoint_time: Annotated[Seconds, "time from SIGTERM to the job's time limit"] = 120.0
    owner_timeout: Annotated[
        float | None, values.duration_or_off, "silence of the run's owner that ends the run; or off"
    ] = 3600.0
    resubmit: Annotated[Count, "new allocations to carry on in after the time limit"] = 0
    overlap: Annotated[
        float | None,
        values.duration_or_off,
        "ask for the next allocation this long before the limit, and move into it; or off",
    ] = None
    stragglers: Annotated[
        Literal["report", "replace", "off"], "replace also swaps a slow host for a spare"
    ] = "report"


class LighthouseConfig(Section, frozen=True):
    min_replicas: Annotated[Positive, "fewest replicas that may train"] = 1
    heartbeat_timeout: Annotated[
        Seconds, "how long a replica of unknown fate stays in the quorum without a heartbeat"
    ] = 1.0
    join_timeout: Annotated[Seconds, "wait for a live replica that is late for a step"] = 60.0


class Config(Section, frozen=True):
    name: Annotated[str, values.name, "the run's name; default: the file's stem"] = "mesh"
    allocator: Annotated[Literal["local", "slurm"], "where the hosts come from"] = "local"
    mesh: MeshConfig = MeshConfig()
    slurm: SlurmConfig = field(default_factory=SlurmConfig)
    setup: Annotated[tuple[str, ...], "shell commands run on each host before its agent"] = ()
    rdma: RdmaConfig = RdmaConfig()
    health: HealthConfig = HealthConfig()
    trainer: TrainerConfig | None = None
    container: ContainerConfig | None = None
    recovery: RecoveryConfig = RecoveryConfig()
    lighthouse: LighthouseConfig | None = None
    notify: Annotated[tuple[str, ...], "a command that gets each notable event on stdin"] = ()


class Plan(Section, frozen=True, kw_only=True):
    """Everything that defines a run. Its folder stores this as `run.json`."""

    version: int = PLAN_VERSION
    config: Config
    base: str  # the config's folder
    groups: dict[str, int]  # each named mesh, and its number of hosts
    check_only: bool = False
    full_check: bool = False
    overrides: tuple[str, ...] = ()  # as given to --set
    notices: tuple[str, ...] = ()  # for the user, on how the config was read
    has_no_file: bool = False  # it stands in for a launcher, in the environment of its caller
    code_root: str | None = None  # the trainer's repository, or else its workdir
    commit: str | None = None  # of that repository, with -dirty if there were edits
    frozen_command: tuple[str, ...] = ()  # the trainer's, on the snapshot's files
    sets_hang_timeout: bool = False  # so that it holds for a script that reports no steps, too

    @property
    def hosts(self) -> int:
        return sum(self.groups.values()) + self.config.mesh.spares

    @property
    def workdir(self) -> str:
        return self.config.trainer.workdir if self.config.trainer else self.base

    @property
    def job_sizes(self) -> list[int]:
        """The number of hosts in each job of a whole allocation."""
        if not self.job_per_group:
            return [self.hosts]
        return [size for size in (*self.groups.values(), self.config.mesh.spares) if size]

    @property
    def on_one_machine(self) -> bool:
        """Whether the hosts are only processes, which share this machine's addresses and GPUs."""
        return self.config.allocator == "local"

    @property
    def job_per_group(self) -> bool:
        return self.config.slurm.jobs == "per-replica"

    @property
    def can_grow(self) -> bool:
        """Whether the run may ask for hosts to replace those that it loses."""
        slurm = self.config.slurm
        pinned = slurm.allocation != "new" or slurm.options.keys() & {"nodelist", "nodefile"}
        return self.on_one_machine or not pinned

    @property
    def has_snapshot(self) -> bool:
        return bool(self.frozen_command)

    @property
    def time_signal(self) -> sbatch_options.TimeSignal | None:
        return sbatch_options.parse_signal(str(self.config.slurm.options.get("signal", "")))

    @property
    def join_timeout(self) -> float:
        """The lighthouse's. A side that is cut off has frozen by then, and cannot go on alone."""
        wanted = self.config.lighthouse.join_timeout if self.config.lighthouse else 0
        return max(wanted, self.config.recovery.host_timeout)

    @property
    def min_groups(self) -> int:
        """How many whole groups the run needs to go on."""
        if self.config.trainer and self.config.lighthouse:
            return self.config.lighthouse.min_replicas
        return len(self.groups)


def replica_groups(mesh: MeshConfig) -> dict[str, int]:
    return {f"replica_{i}": mesh.hosts_per_replica for i in range(mesh.replicas)}
