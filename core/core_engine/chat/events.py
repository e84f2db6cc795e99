"""What a reply is made of. A call's events come together, and `End` is the last."""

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
