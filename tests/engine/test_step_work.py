"""The step thread's work is counted, never timed, and must not grow with what a request brings along."""

import random
import sys
import threading
from collections import Counter
from types import SimpleNamespace

import pytest
from core_engine import LLM, RequestError, SamplingParams, StructuredOutputs
from core_engine.engine.cache.manager import CacheManager
from core_engine.engine.output.stop_strings import StopStrings
from core_engine.engine.output.text import Detokenizer, TextStream
from core_engine.engine.prompts import Prompts
from core_engine.engine.structured.masks import MaskWorkers
from core_engine.runner import forward
from core_engine_builtin.cpu.worker import CpuWorker
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.chat.replies import PLAIN
from tests.engine.fleet import Fleet
from tests.engine.simulation import Simulation, make_request
from tests.engine.test_scheduler import FULL, ROOMY
from tests.engine.test_text import sentencepiece_style
from tests.tiny import tiny_tokenizer


def calls_made(work):
    """Of Python's functions and of C's."""
    events, before = Counter(), sys.getprofile()
    sys.setprofile(lambda _frame, event, _argument: events.update([event]))
    try:
        work()
    finally:
        sys.setprofile(before)
    return events["call"] + events["c_call"]


def spy(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)

    def called(*arguments, **keywords):
        calls.append(arguments)
        return original(*arguments, **keywords)

    monkeypatch.setattr(owner, name, called)
    return calls


def test_hundreds_of_long_stop_strings_cost_a_step_no_more_than_one():
    def cost(count):
        rng, fleet = random.Random(0), Fleet(FULL, [2000], max_sequences=128, max_tokens=512)
        stops = ["".join(rng.choices("abcdef", k=1024)) for _ in range(count)]
        fleet.submit(make_request([1], n=128, stop=stops, max_tokens=50, ignore_eos=True, stream=True))
        fleet.turn(20)
        return calls_made(fleet.turn)

    assert cost(256) < 1.2 * cost(1)


def test_stop_strings_are_found_and_held_back_as_a_plain_search_would():
    rng = random.Random(0)
    for _ in range(500):
        stops = ["".join(rng.choices("abé", k=rng.randint(2, 7))) for _ in range(rng.randint(1, 5))]
        index, text, settled, start = StopStrings(stops), "", 0, rng.randint(0, 3)
        for _ in range(12):
            checked, text = len(text), text + "".join(rng.choices("abé", k=rng.randint(0, 3)))
            places = [(i, s) for i in range(start, len(text)) for s in stops if text.startswith(s, i)]
            assert index.find(text, checked, start) == min(
                ((i, s) for i, s in places if i + len(s) > checked), default=None
            )
            begun = [i for i in range(len(text)) for s in stops if s.startswith(text[i:]) and s != text[i:]]
            settled = index.settled_length(text, settled)
            assert settled == min(begun, default=len(text))


def test_a_call_of_thousands_of_prompts_is_taken_in_a_steps_worth_at_a_time():
    def worst_turn(count):
        fleet = Fleet(FULL, [2000], max_sequences=16, max_tokens=64)
        fleet.submit(*(make_request([1, 2], ignore_eos=True) for _ in range(count)))
        return max(calls_made(fleet.turn) for _ in range(4))

    assert worst_turn(2048) < 1.1 * worst_turn(64)


def test_a_calls_grammar_is_read_once_and_not_on_the_step_thread(llm, monkeypatch):
    readers = []

    class Choices(list):
        def __repr__(self):
            readers.append(threading.current_thread())
            return super().__repr__()

    compiled = spy(monkeypatch, MaskWorkers, "start")
    params = SamplingParams(structured_outputs=StructuredOutputs(choice=Choices(["yes", "no"])))
    assert {result.outputs[0].text for result in llm.generate(["a"] * 300, params)} <= {"yes", "no"}
    assert readers == [threading.current_thread()] and len(compiled) == 1


@pytest.mark.parametrize(
    ("make", "tokens"),
    [
        (tiny_tokenizer, ["æ"]),  # the first byte of three
        (tiny_tokenizer, ["æ", "Ĺ"]),
        (tiny_tokenizer, ["</s>"]),
        (tiny_tokenizer, ["æ", "</s>"]),
        (sentencepiece_style, ["<0xE6>"]),
    ],
)
def test_text_that_never_completes_a_character_is_decoded_in_linear_time(make, tokens, monkeypatch):
    tokenizer = make()
    ids = tokenizer.convert_tokens_to_ids([*tokens * 500, "a"])
    stream, decoded = TextStream(Detokenizer(tokenizer), skip_special=True), spy(monkeypatch, Detokenizer, "decode")
    for id in ids:
        stream.add(id)
    assert stream.text == tokenizer.decode(ids, skip_special_tokens=True)
    assert sum(len(arguments[1]) for arguments in decoded) < 20 * len(ids)


def test_long_runs_of_broken_and_whole_characters_stream_to_their_whole_decoding():
    tokenizer, rng = tiny_tokenizer(), random.Random(0)
    pieces = tokenizer.convert_tokens_to_ids(["æ", "ð", "Ĺ", "¥", "</s>"])
    for _ in range(200):
        ids, stream = rng.choices(pieces, [8, 8, 2, 2, 1], k=100), TextStream(Detokenizer(tokenizer), True)
        for id in ids:
            stream.add(id)
        stream.flush()
        assert stream.text == tokenizer.decode(ids, skip_special_tokens=True)


def test_a_request_that_does_not_fit_is_not_looked_up_again_until_blocks_are_freed(monkeypatch):
    simulation, searches = Simulation(FULL, [100], run_ahead=True, **ROOMY), spy(monkeypatch, CacheManager, "admit")
    simulation.batcher.add(make_request([1] * 200, max_tokens=50, ignore_eos=True))
    simulation.batcher.add(waiting := make_request([2] * 300, max_tokens=1))
    for _ in range(40):
        simulation.step()
    assert len(searches) == 3 and simulation.in_flight
    simulation.drain()
    assert len(searches) == 4 and simulation.outputs[waiting][-1].finished


def test_a_text_that_is_far_too_long_is_refused_after_a_models_length_of_it(llama, monkeypatch):
    with LLM(llama, device="cpu", max_model_len=64) as llm:
        prompts, encoded = llm.engine.prompts, spy(monkeypatch, Prompts, "encode")
        monkeypatch.setattr(prompts, "_max_model_len", 10_000)
        for refused in (llm.generate, lambda text: llm.chat([{"role": "user", "content": text}], chat_template=PLAIN)):
            with pytest.raises(RequestError, match="far more than fit"):
                refused("one two " * 150_000)
        assert 0 < sum(len(call[1]) for call in encoded) < 150_000


def test_a_text_of_long_tokens_that_just_fits_is_not_refused():
    backend = Tokenizer(models.WordLevel({"?": 0}, unk_token="?"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    model = SimpleNamespace(vocab_size=1, why_no_images="", spec=SimpleNamespace(vision=None))
    prompts = Prompts(PreTrainedTokenizerFast(tokenizer_object=backend), model, 1000, None)
    assert len(prompts.read(("a" * 99 + " ") * 1000).token_ids) == 1000


def test_only_the_latest_recordings_are_kept(llama, monkeypatch):
    monkeypatch.setattr(forward, "RECORDINGS_KEPT", 3)
    made = spy(monkeypatch, CpuWorker, "capture")
    with LLM(llama, device="cpu", max_model_len=64, enable_prefix_caching=False) as llm:

        def recorded(length):
            before = len(made)
            llm.generate({"prompt_token_ids": [5] * length}, SamplingParams(max_tokens=1))
            return len(made) - before

        assert [recorded(length) for length in (2, 3, 4, 2, 5, 2, 3)] == [1, 1, 1, 0, 1, 0, 1]
