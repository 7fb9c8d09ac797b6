"""Code that runs in the processes an agent starts, beside the user's. It imports little."""

import os

MAX_FORK_REQUEST = 1 << 17


def own_address() -> str:
    """This host's checked address, as a URL spells it."""
    ip = os.environ["MESHCTL_ADDRESS"]
    return f"[{ip}]" if ":" in ip else ip
