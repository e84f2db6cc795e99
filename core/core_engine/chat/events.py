"""What a reply is made of. A call's events come together, and `End` is the last."""

import secrets
import string
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Reasoning:
    text: str


@dataclass(frozen=True, slots=True)
class Text:
    text: str


@dataclass(frozen=True, slots=True)
class CallStart:
    index: int
    id: str
    name: str


@dataclass(frozen=True, slots=True)
class CallArguments:
    index: int
    text: str
    """The next piece of a JSON object, whatever the model's own format."""


@dataclass(frozen=True, slots=True)
class CallEnd:
    index: int
    complete: bool
    """If not, as when the reply ran out of tokens, its arguments are no valid JSON."""


@dataclass(frozen=True, slots=True)
class End:
    reason: str
    """One of "stop", "tool_calls", "length" and "abort"."""
    stop: str | int | None
    """The stop string, or the id from `stop_token_ids`, that ended it."""
    reasoning_tokens: int


Event = Reasoning | Text | CallStart | CallArguments | CallEnd | End


@dataclass(frozen=True, slots=True)
class ReplyNotes:
    """What the engine knows of a reply beyond its text."""

    markers: tuple[tuple[int, int, int], ...] = ()
    """The start and the end in the text, and the id, of each marker that was a token. A skipped one has no width."""
    reasoning_tokens: int = 0
    cut_short: bool = False
    """A stop ended an answer that a grammar was holding, before it was whole."""


def new_call_id() -> str:
    """Mistral's templates take back only ids of nine letters and digits."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
