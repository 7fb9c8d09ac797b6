"""Reading from NCCL's debug log how it reached other hosts. It has no call that tells."""

import re

SOCKETS = "Socket"

# As in "Channel 00/0 : 0[0] -> 8[0] [send] via NET/AWS Libfabric/0/GDRDMA"
_CHANNEL = re.compile(r"\bvia (?:NET/(.+?)/\d|P2P/(MNNVL))")
_OFI_OVER_TCP = re.compile(r"NET/OFI Selected provider is (tcp|sockets)\b", re.IGNORECASE)


def transports(log: str) -> list[str]:
    """Empty if this rank has no channel to another host."""
    names = {network or nvlink for network, nvlink in _CHANNEL.findall(log)}
    if _OFI_OVER_TCP.search(log):
        names = {SOCKETS if "Libfabric" in name or name == "OFI" else name for name in names}
    return sorted(names)
