"""The GPU stage of a check."""

from meshctl.check.stage import Outcome, Subjects


async def check(subjects: Subjects) -> Outcome:
    return Outcome("there are no GPUs", tested=False)
