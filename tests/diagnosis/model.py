"""Ranks as a look would find them, on a backend whose frames say nothing."""

from meshctl.diagnosis.records import Collective, Frame, GroupPlace, Pace, Rank, Sight

# Under NCCL a rank blocks wherever it next needs a result, and spins there.
ANYWHERE = (Frame("/work/train.py", 90, "log_loss"), Frame("/work/train.py", 120, "<module>"))
LOADING = (Frame("/work/data.py", 41, "__getitem__"), Frame("/work/train.py", 110, "<module>"))


def group(key, size, *, finished=None, pending=None, name="all_reduce", ahead=0, waited=48.0):
    call = Collective(name, pending) if pending else None
    last = pending - 1 if pending else finished
    earlier = (Collective("all_reduce", last),)
    entered = pending + ahead if pending else finished
    title = "" if key == "world" else key
    return GroupPlace(f"nccl {key}", title, size, entered, earlier, call, waited, ANYWHERE, True)


def rank(number, *groups, stack=ANYWHERE, replica=0, sight=None, **fields):
    is_waiting = any(each.pending for each in groups)
    defaults = {"still_for": 48.0, "has_stepped": True, "pace": Pace(0.5)}
    seen = Sight(stack, groups, **{"is_working": is_waiting, **(sight or {})})
    return Rank(replica, number, f"gpu{number // 8:02}", **{"sight": seen, **defaults, **fields})


def three_dimensions(size, culprit):
    """The culprit's tensor-parallel peers wait for it, and all others for one of those."""

    def one(number):
        tp, dp = f"tp{number // 8}", f"dp{number % 8}"
        world = group("world", size, finished=3)
        if number == culprit:
            own = group(tp, 8, finished=99), group(dp, size // 8, finished=24)
            return rank(number, world, *own, stack=LOADING)
        is_peer = number // 8 == culprit // 8
        in_tp = group(tp, 8, pending=100, ahead=9) if is_peer else group(tp, 8, finished=109)
        return rank(number, world, in_tp, group(dp, size // 8, pending=25, waited=47.9))

    return [one(number) for number in range(size)]
