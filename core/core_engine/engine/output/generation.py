"""A request's progress on one replica, and the outputs that report it."""

import time
from array import array
from dataclasses import replace
from os.path import commonprefix

from core_engine.chat.events import ReplyNotes
from core_engine.contracts.errors import EngineError
from core_engine.contracts.step import Scores
from core_engine.engine.output.completion import Completion, logprob_table
from core_engine.engine.output.text import Detokenizer
from core_engine.engine.outputs import CompletionOutput, Logprob, RequestMetrics, RequestOutput
from core_engine.engine.request import Request
from core_engine.engine.scheduling.job import Job
from core_engine.engine.structured.masks import MaskStream


class Generation:
    def __init__(self, request: Request, detokenizer: Detokenizer, masks: MaskStream | None) -> None:
        self.request = request
        self.is_processed = False
        """Whether a logits processor wants its rows."""
        self.crashes_alone = 0
        """How often a worker has failed on the work that it is suspected for, with no other request in the step."""
        self.jobs: dict[Job, None] = {}
        self.completions = [Completion(request, detokenizer, masks)]
        """Every one that may yet be returned. Beam search keeps its best first."""
        self.cached_tokens: int | None = None
        self.prompt_logprobs: list[dict[int, Logprob] | None] = [None]
        self.pooled: list[float] | None = None
        self._detokenizer = detokenizer if request.params.detokenize else None
        self.first_scheduled_time: float | None = None
        self._token_times = array("d")
        self._first_token_time: float | None = None
        self._last_token_time: float | None = None

    def first_unscored_row(self) -> int | None:
        """The position whose logits give the next prompt logprob, if one is still owed."""
        scored = len(self.prompt_logprobs)
        owed = self.request.params.prompt_logprobs is not None and scored < len(self.request.prompt_token_ids)
        return scored - 1 if owed else None

    def mask_streams(self) -> list[MaskStream]:
        return [masks for one in self.completions for masks in (one.masks, one.reply and one.reply.grammar) if masks]

    def add_prompt_scores(self, scores: list[Scores]) -> None:
        self.prompt_logprobs += [logprob_table(position, self._detokenizer) for position in scores]

    def note_token(self) -> None:
        self._last_token_time = time.monotonic()
        self._first_token_time = self._first_token_time or self._last_token_time
        new = max(len(completion.token_ids) for completion in self.completions) - len(self._token_times)
        self._token_times.extend([self._last_token_time] * new)

    def lacks_room(self) -> EngineError | None:
        room = self.request.room
        return room(len(self._token_times)) if room and self.jobs else None

    def finish(self, reason: str) -> None:
        """End what has not ended. Before the fork, one completion stands for all."""
        if not self.completions[0].token_ids:
            self.completions = self.completions[:1] * self.request.params.n
        for completion in self.completions:
            if not completion.finish_reason:
                completion.finish(reason)

    def outcome(self) -> RequestOutput:
        result = self.output()
        if self.request.params.structured_outputs and not result.finished:  # a stop is judged when all have ended
            held = [
                replace(o, finish_reason=None, stop_reason=None) if o.stop_reason is not None else o
                for o in result.outputs
            ]
            return replace(result, outputs=held)
        return result

    def output(self) -> RequestOutput:
        request = self.request
        return RequestOutput(
            request_id=request.id,
            prompt=request.prompt,
            prompt_token_ids=request.prompt_token_ids,
            prompt_logprobs=None if request.params.prompt_logprobs is None else self.prompt_logprobs,
            outputs=self._undecided_outputs() if request.ranked and self.jobs else self._outputs(),
            finished=not self.jobs,
            num_cached_tokens=self.cached_tokens or 0,
            pooled=self.pooled,
            metrics=RequestMetrics(
                arrival_time=request.arrival_time,
                first_scheduled_time=self.first_scheduled_time,
                token_times=self._token_times[:],
                first_token_time=self._first_token_time,
                last_token_time=self._last_token_time,
            ),
        )

    def _outputs(self) -> list[CompletionOutput]:
        completions, params = self.completions, self.request.params
        if self.request.ranked and not params.use_beam_search:
            completions = sorted(completions, key=lambda completion: -completion.cumulative_logprob)
        return [completion.output(index) for index, completion in enumerate(completions[: params.n])]

    def _undecided_outputs(self) -> list[CompletionOutput]:
        """Whichever completions win, they begin with what all have in common."""
        token_ids = list(commonprefix([completion.token_ids for completion in self.completions]))
        first = self.completions[0].output(0)
        text, notes = commonprefix([completion.settled_text for completion in self.completions]), first.notes
        if notes:
            markers = commonprefix([list(completion.markers) for completion in self.completions])
            text = text[: min([len(text), *(m[0] for one in self.completions for m in one.markers[len(markers) :])])]
            notes = ReplyNotes(tuple(markers))
        common = replace(
            first,
            text=text,
            notes=notes,
            token_ids=token_ids,
            logprobs=first.logprobs and first.logprobs[: len(token_ids)],
            cumulative_logprob=None,
            finish_reason=None,
            stop_reason=None,
        )
        return [replace(common, index=index) for index in range(self.request.params.n)]
