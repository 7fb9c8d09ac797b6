"""Code that runs in the processes an agent starts, beside the user's. It imports little."""

MAX_FORK_REQUEST = 1 << 17
