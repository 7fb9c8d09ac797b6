"""What an InfiniBand GID says about routing between subnets.

Its 64-bit prefix ends in two 16-bit fields: the FLID, then the subnet's number.
"""

import ipaddress

_FLID_SHIFT, _SUBNET_SHIFT = 80, 64
_FIELD_MASK = 0xFFFF


def flid(gid: str | None) -> int:
    """The floating LID, by which other subnets reach this port's leaf switch. 0 if it has none."""
    return _field(gid, _FLID_SHIFT)


def subnet_id(gid: str | None) -> int:
    return _field(gid, _SUBNET_SHIFT)


def _field(gid: str | None, shift: int) -> int:
    return (int(ipaddress.IPv6Address(gid or 0)) >> shift) & _FIELD_MASK
