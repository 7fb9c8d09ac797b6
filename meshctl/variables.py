"""The names of all MESHCTL_* environment variables."""

# Set by users. docs/cli.md describes them.
HOME = "MESHCTL_HOME"
LOG = "MESHCTL_LOG"
RDMA = "MESHCTL_RDMA"
VERBS = "MESHCTL_VERBS"
PROBE = "MESHCTL_PROBE"
CHANNELS = "MESHCTL_CHANNELS"

# Set by a job's script, for the agent and all that descends from it.
RUN_DIR = "MESHCTL_RUN_DIR"
JOB = "MESHCTL_JOB"
HOST = "MESHCTL_HOST"
USER_PYTHON = "MESHCTL_USER_PYTHON"  # the interpreter that the user's environment has chosen
ENTER = "MESHCTL_ENTER"  # a command, quoted for a shell, that starts the image's interpreter
HOLDER = "MESHCTL_HOLDER"  # the process whose container that enters, under pyxis

# Set by the agent, for all that it starts.
RDMA_MODE = "MESHCTL_RDMA_MODE"  # the config's rdma.mode
AGENT = "MESHCTL_AGENT"  # its own module, which a supervisor runs on the hosts that it adds
VAULT = "MESHCTL_VAULT"  # the socket at which workers find the host's vault
GPUS = "MESHCTL_GPUS"  # all of this machine's, where several hosts divide them

# Set for health.command.
BUSY = "MESHCTL_BUSY"  # set if the run's own processes work on this host

# Set for one worker or actor process.
BACKEND = "MESHCTL_BACKEND"  # for init_process_group
ADDRESS = "MESHCTL_ADDRESS"  # the host's checked IP address
PORTS = "MESHCTL_PORTS"  # the RDMA ports that passed, in rail order
NIC = "MESHCTL_NIC"  # the device nearest its GPU
LISTENER = "MESHCTL_LISTENER"  # the descriptor of a listening socket that it inherits
REPORT = "MESHCTL_REPORT"  # its agent's socket, and the token that names the process there
PLACE = "MESHCTL_PLACE"  # a worker's place in its world, whatever it does to torchrun's variables
SCRIPT = "MESHCTL_SCRIPT"  # the id of the worker's first Python process
PATIENCE = "MESHCTL_PATIENCE"  # seconds for which threads may keep a finished script alive
TIME_WAITS = "MESHCTL_TIME_WAITS"  # set if its waits for other ranks are to be timed
SNAPSHOT = "MESHCTL_SNAPSHOT"  # the user's code and its frozen copy, as a JSON pair
WARM = "MESHCTL_WARM"  # set if its imports are to be recorded, for its restarts to preload
ON_TRIAL = "MESHCTL_ON_TRIAL"  # set if an update has it heal from replicas that run other code
INSIDE = "MESHCTL_INSIDE"  # the folder and variables that it is to have in the image, as JSON
PYTHON = "MESHCTL_PYTHON"  # the interpreter for mpirun's remote shell
