"""What people have done to a model's monitors, and which silences and retirements follow from that."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from mlflow_conformal.alerts import Alert, AlertKind
from mlflow_conformal.text import Plain, when


@dataclass(frozen=True)
class Control(Plain):
    """One act, with who did it, when and why. A ``kind``, ``stream`` or ``version`` of None means all."""

    action: Literal["silence", "end_silence", "retire", "resume"]
    by: str
    at: datetime
    reason: str = ""
    until: datetime | None = None
    kind: AlertKind | None = None
    stream: str | None = None
    version: str | None = None

    def sentence(self, zone: str = "UTC") -> str:
        notices = f"{self.kind} notices" if self.kind else "all notices"
        monitoring = f"monitoring of the stream {self.stream}" if self.stream else "monitoring"
        monitoring += f" for v{self.version}" if self.version else ""
        did = {
            "silence": f"silenced {notices} until {when(self.until or self.at, zone, clock=True)} {zone}",
            "end_silence": f"ended the silence of {notices}",
            "retire": f"retired {monitoring}",
            "resume": f"resumed {monitoring}",
        }
        return signed(did[self.action], self.by, self.at, self.reason, zone)

    def line(self, zone: str = "UTC") -> str:
        """Return the sentence after one word that says what it is about."""
        word = {"silence": "Silenced", "end_silence": "Ended", "retire": "Retired", "resume": "Resumed"}
        return f"{word[self.action]}. {self.sentence(zone)}"


def signed(did: str, by: str, at: datetime, reason: str, zone: str) -> str:
    """Return a sentence on who did something, when and why."""
    why = f" Reason: {reason}{'' if reason.endswith(('.', '!', '?')) else '.'}" if reason else ""
    return f"On {when(at, zone, clock=True)} {zone}, {by} {did}.{why}"


@dataclass(frozen=True)
class Controls:
    """A model's controls, in the order in which they were recorded."""

    log: tuple[Control, ...] = ()

    def silences(self, now: datetime) -> tuple[Control, ...]:
        """Return the silences that hold. Each runs to its own end, whatever others there are."""
        held: list[Control] = []
        for each in self.log:
            if each.action == "silence" and each.until and each.until > now:
                held.append(each)
            elif each.action == "end_silence":
                held = [silence for silence in held if each.kind not in (None, silence.kind)]
        return tuple(held)

    def retirement(self, stream: str | None) -> Control | None:
        """Return the act that keeps a stream retired, or with None the whole model."""
        acts = (each for each in reversed(self.log) if each.action in ("retire", "resume"))
        last = next((each for each in acts if each.stream in (None, stream) and not each.version), None)
        return last if last and last.action == "retire" else None

    def version_retirement(self, version: str, stream: str) -> Control | None:
        """Return the last act that retired one version's stream. It holds back no job."""
        acts = (each for each in reversed(self.log) if each.version == version)
        return next((each for each in acts if each.stream in (None, stream)), None)


def is_muted(alert: Alert, silences: Iterable[Control]) -> bool:
    """An alert's end is never muted, or an incident from before the silence would stay open."""
    return alert.state == "firing" and any(each.kind in (None, alert.kind) for each in silences)
