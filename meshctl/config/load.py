"""Turning a file or a dict into a run's plan, checked as a whole before anything is submitted."""

import math
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from meshctl import hostlist, text, variables
from meshctl.config import document, images, launchers, sbatch_options, spec, values
from meshctl.config.document import Node
from meshctl.config.reader import Reader
from meshctl.errors import ConfigError

Source = str | os.PathLike[str] | Mapping[str, object]

_SECRET = re.compile(r"(?is)^([^=]*\.env\.[^=]*(?:token|key|secret|pass)[^=]*)=.*")
_MAX_LOCAL_HOSTS = 256
_TORCHFT_HEARTBEAT_SECONDS = 0.1
_PORT = r"([0-9]|\{replica\}){1,5}|\{master_port\}"


def load(source: Source, overrides: Sequence[str] = (), command: Sequence[str] = ()) -> spec.Plan:
    """Read a config. `overrides` are `a.b=value`, and `command` replaces the trainer's."""
    if isinstance(source, Mapping):
        root, base, stem = document.from_python(source), Path.cwd(), "mesh"
    else:
        path = Path(source)
        root, base, stem = document.from_file(path), path.absolute().parent, path.stem
        if root.value is None:
            raise root.error("the config is empty; `meshctl init` writes one to start from")
    for assignment in overrides:
        document.override(root, assignment)
    if command:
        document.graft(
            root, ["trainer", "command"], document.from_python(list(command), "the command")
        )
    if mode := os.environ.get(variables.RDMA):
        document.graft(root, ["rdma", "mode"], Node(mode, variables.RDMA, literal=True))

    reader = Reader()
    config = reader.section(spec.Config, root)
    if "name" not in reader.nodes or reader.nodes["name"].value is None:
        try:
            config = replace(config, name=values.name(stem))
        except ValueError as error:
            raise root.error(f"the file's name cannot name a run ({error}); add `name:`") from None
    config = _resolved(config, base)
    problems = [*_contradictions(config), *_obstacles_to_overlap(config)]
    if problems:
        key, message = problems[0]
        raise reader.nodes.get(key, root).error(message)
    try:
        config = replace(config, container=images.resolved(config, base))
    except ValueError as error:
        raise reader.nodes["container"].error(str(error)) from None
    try:
        config, notices = launchers.adapt(config)
    except ValueError as error:
        raise reader.nodes["trainer.command"].error(str(error)) from None
    doubts = *_doubts_about_commands(config, base), *_doubts_about_paths(config)
    hang_timeout = reader.nodes.get("recovery.hang_timeout")
    return spec.Plan(
        config=config,
        base=str(base),
        groups=spec.replica_groups(config.mesh),
        overrides=tuple(_SECRET.sub(r"\1=...", each) for each in overrides),
        notices=(*notices, *doubts, *_doubts_about_overlap(config)),
        sets_hang_timeout=hang_timeout is not None and hang_timeout.value is not None,
    )


def _doubts_about_commands(config: spec.Config, base: Path) -> list[str]:
    """Only notices, as the nodes may have a file that this host lacks.

    A bare name is not checked, since the nodes look for it on their own PATH.
    """
    commands = {"notify": config.notify, "health.command": config.health.command}
    doubts = [
        f"{key}: {words[0]} is no executable file; check it, or chmod +x"
        for key, words in commands.items()
        if words and os.sep in words[0] and not shutil.which(base / words[0])
    ]
    if problem := launchers.missing_script(config):
        doubts.append(f"trainer.command: {problem}")
    return doubts


def _doubts_about_paths(config: spec.Config) -> list[str]:
    """Only paths directly in the workdir are checked: any other may be a mount that hangs."""
    workdir = config.trainer.workdir if config.trainer else ""
    own = (path for path in map(Path, config.health.paths) if str(path.parent) == workdir)
    try:
        entries = os.listdir(workdir) if workdir and config.health.paths else []  # noqa: PTH208
    except OSError:  # the check will tell
        return []
    return [
        f"health.paths: {path} does not exist; make it, as a host that lacks it fails the check"
        for path in own
        if path.name not in entries
    ]


def _time_limit(config: spec.Config) -> float:
    """Infinite if the config does not say."""
    return sbatch_options.parse_time(str(config.slurm.options.get("time", ""))) or math.inf


def _doubts_about_overlap(config: spec.Config) -> list[str]:
    if (config.recovery.overlap or 0) < _time_limit(config):
        return []
    return [
        "recovery.overlap is no shorter than slurm.time, so the next allocation is asked for when "
        "half of each job's time to train has passed"
    ]


def _obstacles_to_overlap(config: spec.Config) -> list[tuple[str, str]]:
    slurm, recovery = config.slurm, config.recovery
    if not recovery.overlap:
        return []
    warning = sbatch_options.parse_signal(str(slurm.options.get("signal", "")))
    saver, to_save = "checkpoint_time", min(recovery.checkpoint_time, _time_limit(config) / 2)
    if warning:
        saver, to_save = "slurm.signal", warning.seconds
    if slurm.allocation != "new":
        problem = "overlap submits new jobs, so it needs `slurm.allocation: new`"
    elif not recovery.resubmit:
        problem = (
            "overlap moves the run into further allocations; set recovery.resubmit to how many"
        )
    elif pinned := sorted(slurm.options.keys() & {"nodelist", "nodefile"}):
        problem = (
            f"overlap needs other hosts than the run has, which slurm.{pinned[0]} rules out; "
            "use a constraint, or remove one of them"
        )
    elif recovery.overlap <= to_save:
        problem = (
            f"{saver} has the workers save {text.duration(to_save)} before the limit, which "
            "leaves no time to move; make overlap longer than that"
        )
    else:
        return []
    return [("recovery.overlap", problem)]


def _resolved(config: spec.Config, base: Path) -> spec.Config:
    if config.trainer:
        workdir = values.absolute(config.trainer.workdir, base)
        config = replace(config, trainer=replace(config.trainer, workdir=workdir))
    paths = tuple(values.absolute(path, base) for path in config.health.paths if path)
    health = replace(config.health, paths=paths, command=_from_home(config.health.command))
    config = replace(config, health=health, notify=_from_home(config.notify))
    if config.mesh.replicas > 1 and config.lighthouse is None:
        config = replace(config, lighthouse=spec.LighthouseConfig())
    if config.slurm.allocation == "current" and "SLURM_JOB_ID" in os.environ:
        config = replace(config, slurm=replace(config.slurm, allocation=os.environ["SLURM_JOB_ID"]))
    return config


def _from_home(command: tuple[str, ...]) -> tuple[str, ...]:
    return (*map(os.path.expanduser, command[:1]), *command[1:])


def _contradictions(config: spec.Config) -> list[tuple[str, str]]:
    mesh, slurm, rdma, recovery = config.mesh, config.slurm, config.rdma, config.recovery
    hosts = mesh.replicas * mesh.hosts_per_replica + mesh.spares
    on_slurm = config.allocator == "slurm"
    limit = values.MAX_HOSTS if on_slurm else _MAX_LOCAL_HOSTS
    listed = set(hostlist.expand(str(slurm.options.get("nodelist", ""))))
    excluded = set(sbatch_options.excluded_hosts(slurm.options))
    port = config.trainer.env.get("MASTER_PORT") if config.trainer else None
    rules = [
        (
            hosts > limit,
            "mesh",
            f"the mesh has {hosts} hosts; the {config.allocator} allocator takes {limit} at most",
        ),
        (
            config.lighthouse and config.lighthouse.min_replicas > mesh.replicas,
            "lighthouse.min_replicas",
            f"min_replicas is more than mesh.replicas ({mesh.replicas}), so nothing could train",
        ),
        (
            config.lighthouse and config.lighthouse.heartbeat_timeout <= _TORCHFT_HEARTBEAT_SECONDS,
            "lighthouse.heartbeat_timeout",
            "torchft sends a heartbeat every 100ms, so heartbeat_timeout must be longer",
        ),
        (
            recovery.host_timeout < 1,
            "recovery.host_timeout",
            "host_timeout must be 1s or more",
        ),
        (
            rdma.mode == "off" and rdma.min_gbps and variables.RDMA not in os.environ,
            "rdma.min_gbps",
            "min_gbps judges RDMA links, but rdma.mode is off; remove one of them",
        ),
        (
            config.trainer and not Path(config.trainer.workdir).is_dir(),
            "trainer.workdir",
            f"the workdir {config.trainer and config.trainer.workdir} is not a folder",
        ),
        (
            on_slurm and slurm.allocation == "current",
            "slurm.allocation",
            "there is no current allocation (SLURM_JOB_ID is not set); run inside salloc or sbatch",
        ),
        (
            slurm.allocation != "new" and (slurm.jobs != "single" or recovery.resubmit),
            "slurm.allocation",
            "`jobs: per-replica` and `resubmit` submit new jobs, so they need `allocation: new`",
        ),
        (
            "singleton" in str(slurm.options.get("dependency")) and slurm.jobs == "per-replica",
            "slurm.dependency",
            "the run's jobs share a name, so under singleton each would wait for the last to end",
        ),
        (
            port is not None and not re.fullmatch(_PORT, port),
            "trainer.env",
            f"MASTER_PORT is {port!r}; give a number, or leave it out for a free port",
        ),
        (
            listed & excluded,
            "slurm.exclude",
            f"{hostlist.fold(listed & excluded)} is in both nodelist and exclude",
        ),
        (
            listed and slurm.jobs == "per-replica",
            "slurm.nodelist",
            "every job would ask for the whole nodelist; use `jobs: single`, or a constraint",
        ),
    ]
    return [(key, message) for broken, key, message in rules if broken]


def with_groups(plan: spec.Plan, groups: Mapping[str, int]) -> spec.Plan:
    """The plan with named meshes in place of its replicas."""
    for name, hosts in groups.items():
        if not (isinstance(name, str) and name.isidentifier()) or name.startswith("_"):
            raise ConfigError(f"the mesh name {name!r} must be a public Python identifier")
        if name in ("spare", "excluded", "lost"):
            raise ConfigError(f"{name!r} is a host's role; give the mesh another name")
        if not isinstance(hosts, int) or not 1 <= hosts <= values.MAX_HOSTS:
            raise ConfigError(f"the mesh {name!r} needs 1 to {values.MAX_HOSTS} hosts")
    if not groups:
        raise ConfigError("name at least one mesh, such as meshes={'trainer': 2}")
    return replace(plan, groups=dict(groups))
