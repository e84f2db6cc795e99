"""A stand-in for the model that checks the cache instead of computing: each slot holds the prefix written to it.

So does each state, which every token must find at just its own prefix.
"""

import itertools
import random
from collections import Counter, deque

from core_engine import SamplingParams
from core_engine.config.sampling import checked
from core_engine.contracts.attention import NULL_BLOCK
from core_engine.contracts.step import Candidate, Scores, StepResult, TokenScore
from core_engine.engine.cache.manager import CacheManager
from core_engine.engine.output.stop_strings import StopStrings
from core_engine.engine.output.text import Detokenizer
from core_engine.engine.request import Request
from core_engine.engine.router import prefix_keys
from core_engine.engine.scheduling.batcher import Batcher
from core_engine.engine.scheduling.scheduler import Scheduler
from core_engine.engine.speculation.lookup import PromptLookup
from core_engine.engine.speculation.speculator import Speculator

VOCABULARY = 6
EOS = 0
_NUMBERS = itertools.count()


class LetterTokenizer:
    def encode(self, text, **_):
        return [ord(letter) - ord("a") for letter in text]

    def decode(self, ids, **_):
        return "".join(chr(ord("a") + id) for id in ids)


def make_request(prompt, *, salt="", spans=(), stream=False, owner="", group=0, priority=0, **options):
    params = checked(SamplingParams(**options), VOCABULARY)
    return Request(
        id=str(next(_NUMBERS)),
        prompt=None,
        prompt_token_ids=prompt,
        params=params,
        max_tokens=params.max_tokens,
        seed=params.seed or 0,
        vocab_size=VOCABULARY,
        eos_token_ids=frozenset(() if params.ignore_eos else [EOS]),
        stops=StopStrings(params.stop) if params.stop else None,
        cache_salt=salt,
        prefix_keys=prefix_keys(prompt, salt, None, ()),
        owner=owner,
        group=group,
        priority=priority,
        spans=spans,
        stream=stream,
    )


def ranking(prefix):
    rng = random.Random(hash(prefix))
    logprobs = sorted((-5 * rng.random() for _ in range(VOCABULARY)), reverse=True)
    tokens = rng.sample(range(VOCABULARY), VOCABULARY)
    return [TokenScore(token, logprobs[rank], rank + 1) for rank, token in enumerate(tokens)]


def batcher_of(scheduler, max_guesses=0):
    """It takes every guess that it can get, so that no clock decides what a test does."""
    speculator = Speculator(scheduler, [PromptLookup(max_guesses, 2, 4)] if max_guesses else [], adaptive=False)
    return Batcher(scheduler, Detokenizer(LetterTokenizer()), "float32", speculator=speculator)


class Simulation:
    def __init__(self, layout, num_blocks, *, prefix_caching=True, run_ahead=False, max_guesses=0, **limits):
        self.layout, self.limits, self.run_ahead = layout, limits, run_ahead
        self.cache = CacheManager(layout, num_blocks, prefix_caching=prefix_caching)
        self.scheduler = Scheduler(self.cache, **limits)
        self.batcher = batcher_of(self.scheduler, max_guesses)
        self.slots = {}
        self.states = {}
        self.rows_computed = 0
        self.in_flight = deque()
        self.last_drawn = []
        self.outputs = {}
        self.steps = 0

    @property
    def busy(self):
        return bool(self.in_flight or self.scheduler.running or self.scheduler.waiting)

    def step(self):
        if not self.in_flight:
            plan = self.scheduler.schedule()
            assert plan.chunks, "work is queued and nothing was scheduled"
            self._launch(plan)
        may_run_ahead = self.run_ahead and not self.batcher.speculator.would_guess(self.in_flight[0][0])
        if may_run_ahead and (plan := self.scheduler.schedule_ahead(self.in_flight[0][0])) and plan.chunks:
            self._launch(plan)
        self.record(self.batcher.apply(*self.in_flight.popleft()))
        self.check_references()

    def drain(self):
        while self.busy:
            self.step()
        assert all(pool.free == pool.size for pool in self.cache.pools)

    def record(self, deliveries):
        for request, output in deliveries:
            history = self.outputs.setdefault(request, [])
            assert not (history and history[-1].finished)
            history.append(output)

    def check_references(self):
        held = [Counter() for _ in self.cache.pools]
        for job in [*self.scheduler.running, *self.scheduler.waiting]:
            for sequence in job.sequences:
                tables = zip(sequence.tables, self.layout.groups, strict=False)
                blocks = [(group.pool, block) for table, group in tables for block in table]
                blocks += [(-1, slot) for slot in (sequence.state, *sequence.snapshots.values())]
                blocks = [(pool, block) for pool, block in blocks if block != NULL_BLOCK]
                assert len(blocks) == len(set(blocks)), "a table holds a block twice"
                for pool, block in blocks:
                    held[pool][block] += 1
        for counted, pool in zip(held, self.cache.pools, strict=True):
            assert dict(counted) == pool.references, "references differ from the tables"
            assert all(1 <= block <= pool.size for block in counted)

    def _launch(self, plan):
        self.batcher.speculator.add_guesses(plan, None)
        step, size = self.batcher.build_step(plan), self.layout.block_size
        self.steps += 1
        assert len(step.token_ids) <= self.limits["max_tokens"]
        assert len(step.sequence_lengths) <= self.limits["max_sequences"]
        self.rows_computed += len(step.token_ids)
        paged = [copy for copy in step.block_copies if copy.pool < len(self.layout.groups_by_pool)]
        assert not {(pool, source) for pool, source, _ in paged} & {(pool, target) for pool, _, target in paged}
        for pool, source, target in step.block_copies:
            if (pool, source, target) in paged:
                self.slots.update({(pool, target, i): self.slots.get((pool, source, i)) for i in range(size)})
            else:
                self.states[target] = self.states.get(source)
        if self.layout.has_state:
            written = [*step.state_slots.tolist(), *(slot for _, slot in step.snapshots)]
            assert NULL_BLOCK not in written and len(written) == len(set(written)), "two rows write one state"

        prefixes, reads = [], []
        for index, chunk in enumerate(plan.chunks):
            given = step.token_ids[step.query_starts[index] : step.query_starts[index + 1]].tolist()
            tokens = [id if id >= 0 else self.last_drawn[-1 - id] for id in given]
            tokens = (*chunk.sequence.token_ids[: chunk.start], *tokens)
            prefixes += [tokens[: position + 1] for position in range(chunk.start, chunk.stop)]
            variant = chunk.sequence.salt, bool(self.layout.rope_switch and step.long_rope[index])
            if self.layout.rope_switch:
                assert variant[1] == (max(len(chunk.sequence.token_ids), chunk.stop) > self.layout.rope_switch)
            for span in chunk.sequence.spans:
                assert chunk.start not in span[1:] and chunk.stop not in span[1:], "a span is cut"
                first = chunk.first_row + span.start - chunk.start
                assert not chunk.start <= span.start < chunk.stop or (first, first + len(span)) in step.spans
            if self.layout.has_state:
                self._advance_state(step, index, variant, tokens, chunk)
            for group, (window, pool) in enumerate(self.layout.groups):
                for position in range(max(0, chunk.start - window + 1) if window else 0, chunk.stop):
                    slot = pool, int(step.block_tables[group][index, position // size]), position % size
                    begun = [span for span in chunk.sequence.spans if span.start <= position]
                    content = group, variant, begun, tokens[: max([position + 1, *(span.stop for span in begun)])]
                    assert slot[1] != NULL_BLOCK
                    reads.append((slot, content))
                    if position >= chunk.start:
                        self.slots[slot] = content
        for slot, content in reads:
            assert self.slots.get(slot) == content, "a slot holds another token"
        self.in_flight.append((plan, result := result_of(step, prefixes)))
        self.last_drawn = result.token_ids

    def _advance_state(self, step, index, variant, tokens, chunk):
        slot = int(step.state_slots[index])
        assert not chunk.start or self.states.get(slot) == (variant, tokens[: chunk.start]), "a state is another's"
        self.states[slot] = variant, tokens
        for row, snapshot in step.snapshots:
            if 0 <= row - chunk.first_row < len(chunk.token_ids):
                self.states[snapshot] = variant, tokens[: chunk.start + row - chunk.first_row + 1]


def result_of(step, prefixes):
    drawn, logprobs, candidates = [], {}, {}
    for number, draw in enumerate(step.draws):
        options = [score for score in ranking(prefixes[draw.row]) if score.token_id not in draw.banned]
        chosen = options[int(draw.uniform * len(options))]
        drawn.append(chosen.token_id)
        if count := draw.settings.num_candidates:
            candidates[number] = [Candidate(score.logprob, Scores(score, ())) for score in options[:count]]
        elif draw.settings.num_logprobs is not None:
            logprobs[number] = Scores(chosen, ())
    scored = [
        [
            Scores(next(s for s in ranking(prefixes[scoring.first_row + i]) if s.token_id == target), ())
            for i, target in enumerate(scoring.targets)
        ]
        for scoring in step.scorings
    ]
    return StepResult(token_ids=drawn, logprobs=logprobs, candidates=candidates, scored=scored)
