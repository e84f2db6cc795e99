"""An answer without a token limit is weighed as it grows, since few come anywhere near the model's length."""

from core_engine.contracts.errors import EngineError
from core_engine.server.budget import Reservation
from core_engine.server.errors import ApiError

STRETCH_TOKENS = 256
"""So many are weighed at a time, when half of the last stretch is left: a step may add several."""
_REMEDY = "set max_tokens, which reserves the whole answer's memory at the start"


class OutgrownError(ApiError, EngineError):
    """The engine hands it back in place of the request's next output."""


class Growth:
    """A request's `room`, which takes over after the first stretch. It never waits, so no two answers deadlock."""

    def __init__(self, memory: Reservation, token_bytes: int, max_tokens: int) -> None:
        self._memory, self._token_bytes, self._max_tokens = memory, token_bytes, max_tokens
        self._weighed = STRETCH_TOKENS
        memory.expect_growth(STRETCH_TOKENS * token_bytes)

    def __call__(self, tokens: int) -> OutgrownError | None:
        while self._weighed < min(tokens + STRETCH_TOKENS // 2, self._max_tokens):
            more = min(STRETCH_TOKENS, self._max_tokens - self._weighed)
            try:
                self._memory.grow(more * self._token_bytes, _REMEDY)
            except ApiError as error:
                message = f"the answer was given up after {tokens} tokens: {error}"
                return OutgrownError(error.status, message, code=error.code, headers=error.headers)
            self._weighed += more
        return None
