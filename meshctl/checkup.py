"""One line of `meshctl doctor`."""

from typing import Literal, NamedTuple


class Checkup(NamedTuple):
    verdict: Literal["ok", "info", "warn", "fail"]
    subject: str
    message: str
    fix: str = ""
