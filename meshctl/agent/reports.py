"""What a process has reported to its agent, and how long ago."""

from dataclasses import dataclass, field
from typing import Any

from meshctl.remote.protocol import ProcState

_MAX_WARNINGS = 16


@dataclass
class Reported:
    error: str = ""
    warnings: list[str] = field(default_factory=list)
    failed_at: float | None = None
    port: int | None = None
    uses_torch: bool = False
    step: int | None = None
    first_step: int | None = None
    quorum: int | None = None
    first_step_at: float = 0
    stepped_at: float = 0
    yielded_at: float = 0  # it last stepped or waited for a peer
    heard_at: float = 0
    stopped_at: float | None = None

    def hear(self, kind: str, values: list[Any], now: float) -> bool:
        """Take in a report. Returns whether the supervisor should learn of it at once."""
        self.heard_at = now
        match kind, values:
            case "beat", [True]:
                self.yielded_at = now
            case "step", [step, quorum]:
                self.stepped_at = self.yielded_at = now
                self.quorum = quorum
                self.step = self.step if step is None else step
                if self.first_step is None and step is not None:
                    self.first_step, self.first_step_at = step, now
                    return True
            case "error", [text]:
                self.error, self.failed_at = text, now
            case "warning", [text] if len(self.warnings) < _MAX_WARNINGS:
                self.warnings.append(text)
            case "port", [port]:
                self.port = port
            case "torch", []:
                self.uses_torch = True
        return kind not in ("beat", "step")

    def state(self, pid: int, exit_code: int | None, tail: str, now: float) -> ProcState:
        return ProcState(
            pid=pid,
            exit_code=exit_code,
            error=self.error,
            failed_for=None if self.failed_at is None else now - self.failed_at,
            warnings=self.warnings,
            tail=tail,
            port=self.port,
            uses_torch=self.uses_torch,
            step=self.step,
            first_step=self.first_step,
            first_step_ago=now - self.first_step_at,
            quorum=self.quorum,
            idle_for=now - self.stepped_at,
            busy_for=now - self.yielded_at,
            silent_for=now - self.heard_at,
            stopped_for=0 if self.stopped_at is None else now - self.stopped_at,
        )
