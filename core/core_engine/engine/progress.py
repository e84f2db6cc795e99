"""A progress bar for a batch, with its speed. It is drawn only on a terminal."""

import time
from typing import TextIO

from core_engine.contracts.errors import EngineError
from core_engine.engine.outputs import RequestOutput


class Progress:
    def __init__(self, total: int, *, show: bool, pooling: bool = False) -> None:
        from tqdm.auto import tqdm

        title = "Pooling" if pooling else "Generating"
        self._bar = tqdm(total=total, desc=title, unit="prompt", disable=None if show else True)
        self._pooling = pooling
        self._started = time.perf_counter()
        self._prompt_tokens = self._generated_tokens = 0

    def add(self, outcome: RequestOutput | EngineError) -> None:
        if isinstance(outcome, RequestOutput):
            self._prompt_tokens += len(outcome.prompt_token_ids)
            self._generated_tokens += sum(len(output.token_ids) for output in outcome.outputs)
        self._bar.set_postfix_str(f"{self._rate():.1f} tokens/s", refresh=False)
        self._bar.update()

    def print(self, line: str, file: TextIO | None = None) -> None:
        """Write a line without tearing the bar."""
        with self._bar.external_write_mode():
            print(line, file=file, flush=True)

    def summary(self) -> str:
        new = "" if self._pooling else f" and {self._generated_tokens:,} new tokens"
        return (
            f"{self._prompt_tokens:,} prompt tokens{new} in "
            f"{time.perf_counter() - self._started:.2f} s: {self._rate():.1f} tokens/s"
        )

    def close(self) -> None:
        self._bar.close()

    def _rate(self) -> float:
        tokens = self._prompt_tokens if self._pooling else self._generated_tokens
        return tokens / (time.perf_counter() - self._started)
