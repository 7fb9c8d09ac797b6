"""The classes of Xid, the number by which NVIDIA's driver reports an error."""

from meshctl.health.alarms import Response

CONTAINED = 94
UNCONTAINED = (48, 64, 95, 140)  # memory errors that may reach any process
CLEANUP = 45  # follows any process that is killed in mid-work, so it says nothing of the GPU

# Where the response is None, health checkers disagree. The GPU's own state then decides, as it
# does for an Xid that is not listed.
_XIDS: dict[int, tuple[Response | None, str]] = {
    13: ("script", "a fault in a kernel"),
    31: ("script", "an illegal memory access"),
    32: (None, "a corrupt command stream"),
    43: ("script", "a program stopped by its own fault"),
    45: ("script", "work cleaned up after an earlier error or a kill"),
    48: ("leave", "a double-bit memory error"),
    62: (None, "a halt of its microcontroller"),
    63: (None, "a bad row of memory marked for remapping"),
    64: ("leave", "a failure to remap a bad row of memory"),
    68: ("warn", "an error of the video decoder"),
    74: ("leave", "an NVLink error"),
    79: ("leave", "it has fallen off the bus"),
    92: ("warn", "many corrected memory errors"),
    94: ("restart", "a contained memory error"),
    95: ("leave", "an uncontained memory error"),
    109: ("script", "a timeout in switching contexts"),
    119: ("leave", "a timeout of its firmware"),
    120: ("leave", "an error of its firmware"),
    121: (None, "a corrected error on the link to its CPU"),
    140: ("leave", "an unrecovered memory error"),
}


def response_to(number: int) -> Response | None:
    return _XIDS[number][0] if number in _XIDS else None


def describe(number: int) -> str:
    return f"Xid {number} ({_XIDS[number][1]})" if number in _XIDS else f"Xid {number}"
