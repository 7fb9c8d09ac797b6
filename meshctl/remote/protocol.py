"""The requests that agents and supervisors answer. Probes have theirs in `rdma.probing`.

A request with an `epoch` comes from a supervisor, and is refused once a newer one has been heard.
Other clients leave it at 0.
"""

from msgspec import Struct, field

from meshctl.diagnosis.records import Pace, Sight, Source
from meshctl.diagnosis.results import Diagnosis
from meshctl.health.alarms import Alarm
from meshctl.rdma.host.addresses import Interface
from meshctl.rdma.probing.prober import Step
from meshctl.wire import Address, Request


class AgentInfo(Struct, frozen=True):
    """What an agent publishes in the run folder, and answers to Hello."""

    host: str
    port: int
    pid: int
    interfaces: list[Interface]
    gpus: list[str]
    draining: bool = False
    version: int = 1


class ProcSpec(Struct, frozen=True):
    key: str
    argv: list[str]
    log: str  # a file in the run's logs folder
    cwd: str
    env: dict[str, str] = field(default_factory=dict)  # on top of the agent's
    listener: str | None = None  # a reserved socket, passed on as MESHCTL_LISTENER
    warm_args: list[str] | None = None  # what the fork server may run in place of argv
    fork_module: str | None = None  # ours, whose main() a fork of the agent may run instead
    numa: int | None = None
    tied: bool = False  # it ends when the connection that started it does
    reads_lines: bool = False  # its stdin is a pipe from the agent, so it starts cold
    runs_workers: bool = False  # though tied, it is swept up after as a worker is
    is_users: bool = False  # it runs in the run's image, and its Python processes attach
    stops_last: bool = False  # others need it while they save, so it is killed after them


class StepPause(Struct, frozen=True):
    """What a gap between two steps took beyond the usual."""

    number: int  # counts a process's pauses
    seconds: float
    ago: float  # since it ended
    was_held: bool  # the worker was frozen, or its steps were discarded


class LossAlarm(Struct, frozen=True):
    step: int
    loss: str
    usual: float | None  # None if the loss is not finite


class ProcState(Struct, frozen=True, omit_defaults=True):
    """Durations are in seconds up to the moment of the reply, as clocks differ between hosts."""

    pid: int
    exit_code: int | None = None
    error: str = ""  # the traceback that it reported
    failed_for: float | None = None
    tail: str = ""  # its last output, once it has exited
    port: int | None = None  # that it announced
    uses_torch: bool = False
    step: int | None = None
    first_step: int | None = None
    first_step_ago: float = 0
    quorum: int | None = None
    idle_for: float = 0  # since its last step
    busy_for: float = 0  # since it last stepped or waited for a peer
    silent_for: float = 0  # since any of its threads ran
    stopped_for: float = 0
    warnings: list[str] = field(default_factory=list)  # for the user
    committed_in: int | None = None  # the quorum id of its latest committed step
    over_for: float | None = None  # since its script came to its end, or else it exited
    refusal: str = ""  # why its command can never work
    has_script: bool = False  # a Python process has attached
    source: Source = "script"  # of its steps
    step_ago: float | None = None  # unlike `idle_for`, whatever has happened since
    still_for: float = 0  # since it took a step, or entered or finished a collective
    is_watched: bool = False  # a live process of it has a watcher
    phase: str | None = None
    phase_overdue: float | None = None  # for how long it has been past that phase's timeout
    phase_ago: float | None = None  # since it was last within a phase and its timeout
    pace: Pace | None = None
    pauses: list[StepPause] = field(default_factory=list)  # the latest
    numbers: dict[str, float | None] = field(default_factory=dict)  # None if not finite
    loss_alarm: LossAlarm | None = None  # the latest
    saved_ago: float | None = None  # since it took its optimizer's state, as for a checkpoint


class Raised(Struct, frozen=True, omit_defaults=True):
    number: int  # counts an agent's alarms from 1
    alarm: Alarm
    ago: float = 0  # since it was last seen
    path: str = ""  # if it is about one. It then stands until another takes its place
    is_over: bool = False  # that path is well again


class HostState(Struct, frozen=True):
    revision: int
    procs: dict[str, ProcState]
    port_changes: list[tuple[int, str, str]]  # the latest: number, device, message
    draining: bool
    relayed: bool  # a worker has dialled the lighthouse
    torchft_id: str | None = None  # of the replica's manager, if that runs here
    torchft_quiet: bool = False  # it has stopped sending heartbeats
    clock: float | None = None  # the agent's own, for the next Poll to echo
    vouched: dict[str, float] = field(default_factory=dict)  # how long ago, for whose lease
    alarms: list[Raised] = field(default_factory=list)  # the latest of each kind
    unanswered: list[str] = field(default_factory=list)  # paths that are being looked at


class QuorumMembership(Struct, frozen=True):
    """Whom the lighthouse is to count."""

    ids: list[str]
    hold: bool  # grant no quorum that lacks a member of the last one
    out: list[str] = field(default_factory=list)  # dead or cut off, whatever it hears of them
    leaving: list[str] = field(default_factory=list)  # once they have finished their step
    starting: int = 0  # how many start together, while none has the model


class Standing(Struct, frozen=True, kw_only=True):
    """A voter's answer to a canvass."""

    epoch: int  # the highest that it has heard or voted for
    heard_epoch: int
    silence: float  # since it heard a supervisor
    would_vote: bool
    starting: bool  # it has started a supervisor, which is yet to be heard
    vouches: bool  # for the asker's lease
    disowns: bool  # the asker has been given up
    backup: tuple[int, int] = (0, 0)  # its copy of the journal: the sender's epoch, and its length


TIMED_OUT = 124  # as timeout(1) reports it


class CommandResult(Struct, frozen=True):
    exit_code: int
    stdout: bytes
    stderr: bytes


# To an agent


class Hello(Request[AgentInfo], frozen=True):
    pass


class Configure(Request[int], frozen=True):
    """What holds until the next of these. The reply is the loopback port of the agent's relay."""

    wire_name = "Orders"

    epoch: int
    place: int = field(name="rank")  # in the line of candidates for the next supervisor
    lighthouse: Address | None
    watch: list[str]  # RDMA ports
    supervisor_host: str = ""
    voters: dict[str, Address] = field(default_factory=dict)
    lost: list[str] = field(default_factory=list)  # told only to voters
    ping: list[str] = field(default_factory=list)  # a command that succeeds if the scheduler does
    membership: tuple[str, QuorumMembership] | None = None  # with the lighthouse's key, on its host
    supervisor: Address | None = None  # for clients
    some_are_missing: bool = False  # of the run's hosts; told only to voters
    lost_replicas: list[str] = field(default_factory=list)  # the latest; see `survivors._lose`


class Poll(Request[HostState], frozen=True):
    """The heartbeat: answered when the state passes `revision`, or after `wait` seconds."""

    epoch: int
    revision: int = -1
    wait: float = 0
    # The lease. A moment on the agent's own clock, so that a poll that was long under way is void.
    in_touch_at: float | None = None
    show_on_disk: bool = False  # some host is silent, and must be able to see that this one lives
    look: bool = False  # first at memory and disks, as a worker has failed


class RelayedPoll(Request[HostState], frozen=True):
    """A heartbeat that a collector passes on. It is answered at once."""

    epoch: int
    in_touch_at: float | None


class Collected(Struct, frozen=True, array_like=True):
    """One host's answer to a collector."""

    clock: float | None
    age: float
    state: HostState | None  # None if only the clock has changed since the last reply


class PollSection(Request[dict[str, Collected]], frozen=True):
    """Poll these hosts. The reply has those that answer in time."""

    epoch: int
    hosts: dict[str, float | None]  # with each one's `Poll.in_touch_at`
    new: dict[str, Address]  # those of them that the last reply lacked
    patience: float


class Reach(Request[list[bool]], frozen=True):
    """Whether the kernel at each address answers a connection within `patience` seconds."""

    addresses: list[Address]
    patience: float


class Backup(Request[int], frozen=True):
    """Hold these lines of the journal, from index `start` on. The reply is how many are held."""

    epoch: int
    start: int
    lines: list[bytes]


class FetchBackup(Request[list[bytes]], frozen=True):
    pass


class Canvass(Request[Standing], frozen=True):
    host: str


class Vote(Request[bool], frozen=True):
    epoch: int


class HearsSupervisor(Request[bool], frozen=True):
    """All that the agents of release 0.1.0 ask of a voter."""


class FindSupervisor(Request[Address | None], frozen=True):
    """Where the one that this agent last heard takes requests. The journal may be behind."""


class Warm(Request[bool], frozen=True):
    """Start the fork server if there is none. Answered when it is ready, or has failed."""

    env: dict[str, str]
    cwd: str
    modules: list[str]
    later: list[str]
    python: str = ""  # the user's, if that is not ours


class AwaitFreeGpus(Request[str | None], frozen=True):
    """Until ended workers hold no GPU memory. If it gives up, the reply tells who still does."""


class FindVault(Request[int | None], frozen=True):
    """The port of its host's vault."""

    start: bool = False  # if there is none


class Evacuate(Request[None], frozen=True):
    """From an agent to its vault: the host is going, and no supervisor has had files written."""


class Reserve(Request[int], frozen=True):
    """Listen on a free port, for a process that is yet to start."""

    key: str
    port: int = 0  # this one instead


class Spawn(Request[int], frozen=True):
    spec: ProcSpec
    epoch: int = 0


class Wait(Request[ProcState], frozen=True):
    key: str
    for_port: bool = False  # answer as soon as it announces one


class Signal(Request[None], frozen=True):
    key: str
    number: int
    to_script: bool = False  # past any wrappers


class Stacks(Request[str], frozen=True):
    key: str


class Look(Request[dict[str, Sight]], frozen=True):
    """Into these workers, as far as each can be seen."""

    keys: list[str]
    stalled: list[str]  # those that stand still, and so are worth a closer look
    may_interrupt: bool  # those, by a signal, where no thread can give a stack


class Stop(Request[None], frozen=True):
    """End and forget every process whose key starts with one of `prefixes`."""

    prefixes: list[str]
    grace: float
    epoch: int = 0


class Execute(Request[CommandResult], frozen=True):
    argv: list[str]
    cwd: str
    env: dict[str, str]
    timeout: float


class Echo(Request[bytes], frozen=True):
    data: bytes


class ProbeTcp(Request[Step], frozen=True):
    peer: str
    address: Address


class DismissProber(Request[None], frozen=True):
    pass


class Shutdown(Request[None], frozen=True):
    epoch: int = 0
    crash: bool = False  # as an injected fault


# To a supervisor


class StopRun(Request[None], frozen=True):
    cause: str


class SignalWorkers(Request[None], frozen=True):
    number: int


class CheckNow(Request[int], frozen=True):
    """The reply is the number of the check's report."""

    full: bool


class Exclude(Request[None], frozen=True):
    host: str


class Inject(Request[str], frozen=True):
    fault: str
    replica: int | None
    rank: int | None
    host: str | None


class Steps(Request[dict[int, int]], frozen=True):
    pass


class Why(Request[Diagnosis], frozen=True):
    pass
