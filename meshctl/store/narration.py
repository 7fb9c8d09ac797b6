"""Journal events in words."""

from typing import NamedTuple

from meshctl import hostlist, system, text
from meshctl.store import events as ev


class Remark(NamedTuple):
    topic: str
    message: str
    tone: str = ""  # "", "warn" or "fail"
    routine: bool = False  # not worth a line while a run is followed


def describe(event: ev.Event) -> Remark:
    return _of_jobs(event) or _of_hosts(event) or _of_training(event) or _of_run(event)


def _of_jobs(event: ev.Event) -> Remark | None:
    match event:
        case ev.JobSubmitted():
            return Remark("submit", f"job {event.job} for {text.count(event.size, 'host')}")
        case ev.JobStarted():
            return Remark("allocate", f"job {event.job} has {hostlist.brief(event.hosts, 40)}")
        case ev.JobEnded(kind="unknown"):
            message = f"job {event.job} ended ({event.outcome}), for a reason that is not known"
            return Remark("allocate", message, "warn")
        case ev.JobEnded():
            return Remark("allocate", f"job {event.job} ended ({event.outcome})", "warn")
        case ev.JobReleased():
            return Remark("allocate", f"releasing job {event.job}")
        case ev.HostsWanted():
            return Remark("allocate", "asking for more hosts")
        case ev.HostsRefused():
            return Remark("allocate", f"no more hosts for now: {event.reason}", "warn")
        case ev.OverlapStarted():
            left, jobs = text.duration(event.ends_at - event.time), ", ".join(event.jobs)
            return Remark("move", f"{left} to the time limit of job {jobs}: preparing to move")
        case ev.TimeWarned(early=True):
            name = system.signal_name(event.signal)
            return Remark("move", f"the next allocation is ready: workers get {name}")
        case ev.TimeUp(early=True):
            return Remark("move", "the next allocation is ready: workers get SIGTERM")
        case ev.TimeWarned():
            left, name = text.duration(event.ends_at - event.time), system.signal_name(event.signal)
            return Remark("allocate", f"{left} to the time limit: workers get {name}", "warn")
        case ev.TimeUp():
            left = text.duration(event.ends_at - event.time)
            return Remark("allocate", f"{left} to the time limit: workers get SIGTERM", "warn")
        case ev.Renewing() if event.kept:
            return Remark("allocate", f"carrying on in job {', '.join(event.kept)}")
        case ev.Renewing():
            return Remark("allocate", "carrying on in a new allocation")
    return None


def _of_hosts(event: ev.Event) -> Remark | None:
    match event:
        case ev.SupervisorMoving():
            return Remark("move", f"the supervisor leaves {event.host}")
        case ev.SupervisorStarted(planned=True):
            return Remark("agents", f"supervisor on {event.host}")
        case ev.SupervisorStarted(epoch=1):
            return Remark("agents", f"supervisor on {event.host}", routine=True)
        case ev.SupervisorStarted():
            return Remark("agents", f"supervisor {event.epoch} took over on {event.host}", "warn")
        case ev.HostJoined():
            return Remark("agents", f"{event.host} is up at {event.address}", routine=True)
        case ev.HostLost():
            return Remark("agents", f"lost {event.host}: {event.reason.splitlines()[0]}", "fail")
        case ev.HostSuspected():
            return Remark("check", f"workers keep failing on {event.host}", "warn")
        case ev.HostSlow():
            return Remark("place", f"{event.host} is slow enough to be traded for a spare", "warn")
        case ev.HostExcluded():
            return Remark("place", f"excluded {event.host}: {event.reason}", "warn")
        case ev.CheckStarted():
            return Remark("check", f"checking {hostlist.brief(event.hosts, 40)}")
        case ev.Checked():
            bad = f"; excluded {hostlist.brief(event.failed, 40)}" if event.failed else ""
            tone = "" if event.verdict == "pass" else event.verdict
            return Remark("check", f"{event.verdict} over {event.transport}{bad}", tone)
        case ev.Placed():
            return Remark("place", f"{event.group} on {hostlist.brief(event.hosts)}", routine=True)
        case ev.Swapped(old=None):
            return Remark("place", f"{event.new} joins {event.group}")
        case ev.Swapped():
            swap = f"swapped {event.old} for {event.new} in {event.group}"
            return Remark("place", f"{swap}: {event.reason}", "warn")
        case ev.Ready():
            return Remark("ready", "the mesh is ready")
        case ev.PortChanged():
            return Remark("fabric", f"{event.host} {event.message}", "warn")
        case ev.HostAlarm(is_over=True):
            return Remark("alarm", f"{event.host}: {event.message}")
        case ev.HostAlarm():
            tone = "fail" if event.response == "leave" else "warn"
            return Remark("alarm", f"{event.host}: {event.message}", tone)
    return None


def _of_training(event: ev.Event) -> Remark | None:
    match event:
        case ev.Prepared(reason=""):
            return Remark("train", f"backend {event.backend}")
        case ev.Prepared():
            return Remark("train", f"backend {event.backend}: {event.reason}")
        case ev.LighthouseStarted():
            return Remark("train", f"lighthouse on {event.host}")
        case ev.LighthouseLost():
            return Remark("train", f"lost the lighthouse: {event.reason}", "fail")
        case ev.LighthouseMoving():
            return Remark("move", f"the lighthouse leaves {event.host}")
        case ev.ReplicaMoving():
            return Remark("move", f"replica {event.replica} leaves for the next allocation")
        case ev.ReplicaStarted():
            hosts = hostlist.brief((worker.host for worker in event.workers), 30)
            workers = text.count(len(event.workers), "worker")
            return Remark("train", f"replica {event.replica} started: {workers} on {hosts}")
        case ev.ReplicaJoined():
            return Remark("train", f"replica {event.replica} joined at step {event.step}")
        case ev.ReplicaBehind():
            message = f"the quorum goes on without replica {event.replica}, at step {event.step}"
            return Remark("train", message, routine=True)
        case ev.Progress():
            steps = ", ".join(f"replica {index} at {step}" for index, step in event.steps.items())
            return Remark("train", steps or f"quorum {event.quorum}", routine=True)
        case ev.Stalled():
            return Remark("stall", event.diagnosis.summary, "warn")
        case ev.Unstalled():
            return Remark("stall", "training moves again")
        case ev.Straggling():
            return Remark("slow", event.summary, "warn")
        case ev.LossWentWrong():
            return Remark(
                "loss", f"replica {event.replica} rank {event.rank}: {event.summary}", "warn"
            )
        case ev.ReplicaFailed():
            return Remark("train", ev.cause_of(event), "fail")
        case ev.ReplicaFinished():
            return Remark("train", f"replica {event.replica} finished")
        case ev.StateLost(is_planned=True):
            return Remark("train", "the workers resume from what they save", routine=True)
        case ev.StateLost(has_older=True):
            message = (
                f"the replicas that had reached step {event.step} are gone: training goes on from "
                "one that was left behind, or from the script's last checkpoint"
            )
            return Remark("train", message, "fail")
        case ev.StateLost(has_vaults=True):
            message = "no worker has the model: training goes on from the Checkpointer's last step"
            return Remark("train", message, "warn", routine=event.only_replica)
        case ev.StateLost(only_replica=True):
            resuming = "it resumes from the script's last checkpoint"
            return Remark("train", f"step {event.step} was only in memory: {resuming}", "warn")
        case ev.StateLost():
            message = (
                f"EVERY REPLICA HAS DIED. The state in memory (step {event.step}) is gone: "
                "training goes on from the script's last checkpoint, or from the start"
            )
            return Remark("train", message, "fail")
        case ev.StepsInDoubt():
            hosts = hostlist.fold(event.hosts)
            return Remark("train", f"any steps that were taken only on {hosts} are lost", "warn")
        case ev.Injected():
            return Remark("inject", f"{event.fault}: {event.target}", "warn")
    return None


def _of_run(event: ev.Event) -> Remark:
    match event:
        case ev.UpdateStarted():
            how = "one replica at a time" if event.rolling else "all workers stop, and start again"
            return Remark("update", f"update {event.number}: {how}")
        case ev.UpdateFailed():
            return Remark("update", f"update {event.number} is taken back: {event.reason}", "fail")
        case ev.UpdateEnded():
            how = "is done" if event.succeeded else "has been taken back"
            message = "; ".join(filter(None, (f"update {event.number} {how}", event.remark)))
            return Remark("update", message, "" if event.succeeded else "warn")
        case ev.CheckpointLoaded():
            source = {"memory": "memory", "peer": "a peer's memory", "files": "files"}[event.source]
            return Remark("save", f"replica {event.replica} loaded step {event.step} from {source}")
        case ev.CheckpointWritten():
            return Remark("save", f"wrote {event.path} in {text.precise_duration(event.seconds)}")
        case ev.Notice():
            return Remark("note", event.message, "warn")
        case ev.Ended():
            return Remark("end", ": ".join(filter(None, (event.state, event.cause))), routine=True)
        case ev.Ending(state="stopped"):
            return Remark("end", f"stopping: {event.cause}", "warn")
    return Remark("", ev.in_brief(event), routine=True)
