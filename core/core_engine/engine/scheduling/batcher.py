"""Turns one replica's requests into steps, and the steps' results into outputs. It has no threads and no model."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, cast

import numpy as np

from core_engine.contracts.errors import EngineError, NotFiniteError, RequestError
from core_engine.contracts.step import Draw, Scoring, Step, StepResult
from core_engine.engine.cache.sequence import Sequence
from core_engine.engine.output.generation import Generation
from core_engine.engine.output.text import Detokenizer
from core_engine.engine.outputs import EngineStats, RequestOutput
from core_engine.engine.request import Request
from core_engine.engine.scheduling.beam_search import BeamJob
from core_engine.engine.scheduling.decoding import DecodingJob
from core_engine.engine.scheduling.images import HeldImages
from core_engine.engine.scheduling.job import Chunk, Plan
from core_engine.engine.scheduling.sampling import SampleJob
from core_engine.engine.scheduling.scheduler import Scheduler
from core_engine.engine.scheduling.steps import step_of
from core_engine.engine.speculation.speculator import Speculator
from core_engine.engine.structured.masks import MaskStream

if TYPE_CHECKING:
    from core_engine.runner.sampling.processors import Processors

logger = logging.getLogger(__name__)

Delivery = tuple[Request, RequestOutput | EngineError]


class Batcher:
    def __init__(
        self,
        scheduler: Scheduler,
        detokenizer: Detokenizer,
        dtype: str,
        processors: "Processors | None" = None,
        images: HeldImages | None = None,
        speculator: Speculator | None = None,
    ) -> None:
        self.scheduler, self.speculator = scheduler, speculator or Speculator(scheduler)
        self._processors, self._images = processors, images
        self._dtype = dtype
        self._detokenizer = detokenizer
        self._generations: dict[Request, Generation] = {}
        self._counters = EngineStats()
        self._epoch = 0
        scheduler.images = images
        self.finished = 0
        """How many requests have run to their end."""

    def reset_prefix_cache(self) -> None:
        """Later requests name their blocks anew, so they match none of these, which give way as space is needed."""
        self._epoch += 1

    def forget_what_workers_hold(self) -> None:
        self.reset_prefix_cache()
        self.scheduler.adapters.clear()
        self.speculator.forget(everything=True)
        if self._images:
            self._images.clear()

    def add(self, request: Request, masks: MaskStream | None = None) -> None:
        generation = self._generations[request] = Generation(request, self._detokenizer, masks)
        generation.is_processed = bool(
            self._processors and self._processors.want(request.params, request.prompt_token_ids)
        )
        sequence = Sequence(
            request.prompt_token_ids.copy(),
            self._salt(request),
            request.adapter,
            spans=request.spans,
            images=request.images,
        )
        if request.params.use_beam_search:
            self.scheduler.add(BeamJob(generation, self.scheduler, sequence))
        else:
            self.scheduler.add(SampleJob(generation, self.scheduler, sequence, range(request.width)))

    def evacuate(self, crashed: Iterable[Plan]) -> dict[Request, Generation]:
        """The workers are gone. Gives up every request, to be resumed here or elsewhere as after a preemption."""
        for chunk in (chunk for plan in crashed for chunk in plan.chunks):
            chunk.job.suspected_until = max(chunk.job.suspected_until, chunk.stop)
        self.scheduler.clear()
        self.forget_what_workers_hold()
        if self._processors:
            self._processors.release_all()
        generations, self._generations = self._generations, {}
        return generations

    def resume(self, generation: Generation) -> None:
        self._generations[generation.request] = generation
        for job in cast(list[DecodingJob], list(generation.jobs)):
            job.scheduler = self.scheduler
            for sequence in job.sequences:
                sequence.start_over(self._salt(job.request))
            self.scheduler.add(job)

    def abort(self, request: Request) -> list[Delivery]:
        if request not in self._generations:
            return []
        try:
            return [(request, self._stop(self._generations[request], "abort").output())]
        except Exception as error:
            return [self._fail(request, error)]
        finally:
            if not self.scheduler.running:  # no step may follow
                self.speculator.forget()

    def drop_failed(self) -> list[Delivery]:
        """The requests whose grammar or image has failed on another thread."""
        errors = {
            job.request: error
            for job in cast(list[DecodingJob], self.scheduler.running)
            if any(job.request.grammar) or job.request.images
            for sequence in job.sequences
            if (error := self._error_beside(job, sequence))
        }
        return [self._fail(request, grammar_error(error)) for request, error in errors.items()]

    def build_step(self, plan: Plan) -> Step:
        rows = 0
        draws: list[Draw] = []
        scorings: list[Scoring] = []
        poolings: list[range] = []
        token_types: list[int] = []
        for chunk in plan.chunks:
            job, chunk.first_row = cast(DecodingJob, chunk.job), rows
            rows += len(chunk.token_ids)
            is_at_end = chunk.stop >= len(chunk.sequence.token_ids)
            if task := job.request.pooling:
                token_types += task.token_types or [0] * len(chunk.token_ids)
                if is_at_end:
                    chunk.pooling, shift = len(poolings), chunk.first_row - chunk.start
                    poolings.append(range(task.positions.start + shift, task.positions.stop + shift))
            elif is_at_end:
                first_draw = len(draws)
                draws += job.draws(chunk)
                chunk.draws = range(first_draw, len(draws))
                if job.generation.is_processed:
                    chunk.to_process = draws[first_draw:]
            if chunk.token_ids[0] >= 0 and (scoring := job.scoring(chunk)):
                chunk.scoring = len(scorings)
                scorings.append(scoring)
        adapters = self.scheduler.adapters
        slots, loads = adapters.place([one.sequence.adapter for one in plan.chunks]) if adapters.count else (None, [])
        step = step_of(
            plan,
            self.scheduler.cache.layout,
            adapter_slots=None if slots is None else np.array(slots, np.int32),
            adapter_loads=loads,
            token_types=np.array(token_types, np.int32) if any(token_types) else None,
            draws=draws,
            scorings=scorings,
            returned_rows=[chunk.to_process[0].row for chunk in plan.chunks if chunk.to_process],
            poolings=poolings,
        )
        return self._images.add_to(step, plan) if self._images else step

    def apply(self, plan: Plan, result: StepResult) -> list[Delivery]:
        self.speculator.note_end(plan)
        chunks, deliveries = self._drop_not_finite(plan.chunks, result)
        advanced: dict[Generation, None] = {}
        for chunk in chunks:
            job = cast(DecodingJob, chunk.job)
            try:
                if job in job.generation.jobs and self._advance(job, chunk, result):  # it may have ended meanwhile
                    advanced[job.generation] = None
            except Exception as error:
                advanced.pop(job.generation, None)
                deliveries.append(self._fail(job.request, error))
        if plan.is_trial:
            _acquit(chunks)
        for generation in advanced:
            try:
                deliveries += self._report(generation)
            except Exception as error:
                deliveries.append(self._fail(generation.request, error))
        self.speculator.forget()
        return deliveries

    def stats(self) -> EngineStats:
        scheduler, pools = self.scheduler, self.scheduler.cache.pools
        running = len({job.request for job in scheduler.running.copy()})
        return replace(
            self._counters,
            running=running,
            blocks_used=sum(pool.size - pool.free for pool in pools),
            blocks_total=sum(pool.size for pool in pools),
            preemptions=scheduler.preemptions,
            images_encoded=self._images.encoded if self._images else 0,
        )

    def _error_beside(self, job: DecodingJob, sequence: Sequence) -> BaseException | None:
        if (masks := job.completion(sequence).masks) and (error := masks.error()):
            return error
        return self._images.inputs.error(sequence) if self._images else None

    def _salt(self, request: Request) -> str:
        return f"{self._epoch}:{request.cache_salt}"

    def _advance(self, job: DecodingJob, chunk: Chunk, result: StepResult) -> bool:
        """Whether the request has something new to show."""
        generation = job.generation
        if chunk.scoring is not None:
            generation.add_prompt_scores(list(result.scored[chunk.scoring]))
        if job.request.pooling and chunk.pooling is not None:
            generation.pooled = job.request.pooling.result(result.pooled[chunk.pooling])
        elif not chunk.draws:
            self.scheduler.cache.commit(chunk.sequence, chunk.stop)
            return False
        if not generation.completions[0].token_ids:
            self._count_prompt(generation)
        if job.request.max_tokens and chunk.to_process:
            self._counters.generation_tokens += self._advance_processed(job, chunk, result)
        elif job.request.max_tokens:
            self._count_generated(chunk, job.advance(chunk, result))
        else:
            self.scheduler.cache.commit(chunk.sequence, chunk.stop)
            self._stop(generation, "length")
        return True

    def _report(self, generation: Generation) -> list[Delivery]:
        generation.note_token()
        if refusal := generation.lacks_room():
            self.abort(generation.request)
            return [(generation.request, refusal)]
        if not generation.jobs:
            self._generations.pop(generation.request, None)
            self.finished += 1
        return [(generation.request, generation.outcome())] if generation.request.stream or not generation.jobs else []

    def _fail(self, request: Request, error: BaseException) -> Delivery:
        """Its outputs may be half changed, so only its jobs are touched. If that raises too, the replica restarts."""
        if generation := self._generations.pop(request, None):
            for job in cast(list[DecodingJob], list(generation.jobs)):
                job.end()
        if isinstance(error, EngineError):
            return request, error
        logger.error("request %s failed", request.id, exc_info=error)
        return request, EngineError(
            f"this request failed with {type(error).__name__}; the engine's log has the details"
        )

    def _advance_processed(self, job: DecodingJob, chunk: Chunk, result: StepResult) -> int:
        """With draws of its own in place of the worker's."""
        processors, completion = cast("Processors", self._processors), job.completion(chunk.sequence)
        request, draws = job.request, chunk.to_process
        logits, tokens = result.logits[draws[0].row], (request.prompt_token_ids, completion.token_ids)
        chunk.draws = range(len(draws))
        generated = job.advance(chunk, processors.draw(completion, request.params, *tokens, logits, draws))
        if completion.finish_reason or len(draws) > 1:
            processors.release(completion)
        return generated

    def _drop_not_finite(self, chunks: list[Chunk], result: StepResult) -> tuple[list[Chunk], list[Delivery]]:
        """The sound chunks, and errors for the others. Those are never committed, so no prompt finds their blocks."""
        if not (rows := set(result.not_finite)):
            return chunks, []
        sound: list[Chunk] = []
        errors: list[Delivery] = []
        for chunk in chunks:
            job = cast(DecodingJob, chunk.job)
            if rows.isdisjoint(range(chunk.first_row, chunk.first_row + len(chunk.token_ids))):
                sound.append(chunk)
                continue
            if self._images:
                self._images.forget(chunk.sequence)
            if chunk.guesses:  # a guess may be to blame, so it runs again without
                job.may_guess = False
                if self.scheduler.cache.layout.has_state and chunk.sequence.is_cached:
                    self.scheduler.recompute(job)
            elif job in job.generation.jobs:
                error = _image_error(job.request, result) or _not_finite_error(self._dtype)
                errors.append(self._fail(job.request, error))
        return sound, errors

    def _count_prompt(self, generation: Generation) -> None:
        self._counters.prompt_tokens += len(generation.request.prompt_token_ids)
        self._counters.prefix_cache_queries += len(generation.request.prompt_token_ids)
        self._counters.prefix_cache_hits += generation.cached_tokens or 0

    def _count_generated(self, chunk: Chunk, tokens: int) -> None:
        self._counters.generation_tokens += tokens
        if chunk.guesses:
            self._counters.drafts += 1
            self._counters.guessed_tokens += chunk.guesses
            self._counters.accepted_tokens += tokens - 1
            self.speculator.learn(chunk, tokens - 1)

    def _stop(self, generation: Generation, reason: str) -> Generation:
        for job in cast(list[DecodingJob], list(generation.jobs)):
            job.end()
        generation.finish(reason)
        del self._generations[generation.request]
        return generation


def _acquit(chunks: list[Chunk]) -> None:
    """The suspects that have done alone all that they were doing at the crash."""
    for job in {cast(DecodingJob, chunk.job) for chunk in chunks}:
        if all(sequence.computed >= job.suspected_until for sequence in job.sequences):
            job.suspected_until = 0
            if not any(other.suspected_until for other in job.generation.jobs):
                job.generation.crashes_alone = 0


def _image_error(request: Request, result: StepResult) -> RequestError | None:
    for number, image in enumerate(request.images, 1):
        if cause := result.image_errors.get(image.key):
            return RequestError(f"image {number}: the vision tower failed on it: {cause}")
    return None


def _not_finite_error(dtype: str) -> NotFiniteError:
    cause = "the checkpoint's weights are probably damaged; download, train or convert it again"
    if dtype == "float16":
        cause = (
            "its activations probably overflow float16; start the engine with --dtype bfloat16 "
            '(dtype="bfloat16") or, on a device without it, float32, and if that fails too, check the weights'
        )
    return NotFiniteError(f"the model computed numbers that are not finite (NaN or infinity) for this request: {cause}")


def grammar_error(error: BaseException) -> EngineError:
    return error if isinstance(error, EngineError) else RequestError(f"the output's grammar failed: {error}")
