import json
import subprocess
import sys
import time

import pytest
from core_engine import LLM, SamplingParams
from core_engine.cli.main import main
from openai.types import Completion, CreateEmbeddingResponse
from openai.types.chat import ChatCompletion

from tests.adapters.made import PROMPT, adapter
from tests.pooling.checkpoints import tiny_model, write_modules
from tests.tiny import tiny_checkpoint

CHAT, TEXT, EMBED = "/v1/chat/completions", "/v1/completions", "/v1/embeddings"
HELLO = [{"role": "user", "content": "Hello"}]


def line(custom_id, url, **body):
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": body}


@pytest.fixture
def batch(long_model, tmp_path, capsys):
    """Runs lines, which may be text, and gives the status, the results and the messages."""

    def run(lines, *flags, model=long_model, output="out.jsonl"):
        text = "".join(f"{one if isinstance(one, str) else json.dumps(one)}\r\n" for one in lines)
        (tmp_path / "in.jsonl").write_text("\N{BYTE ORDER MARK}" + text)
        capsys.readouterr()
        files = ["-i", str(tmp_path / "in.jsonl"), "-o", str(tmp_path / output)]
        status = main(["run-batch", "--model", str(model), *files, *flags])
        return status, list(map(json.loads, (tmp_path / output).read_text().splitlines())), capsys.readouterr().err

    return run


def bodies(results):
    return [result["response"]["body"] for result in results]


def test_chats_and_completions_come_back_as_openai_writes_them(batch, long_model):
    greedy = {"model": "mine", "temperature": 0, "max_tokens": 6}
    lines = [
        line("a", CHAT, messages=HELLO, stream=True, **greedy),
        line("b", TEXT, prompt=["x", "y"], logprobs=1, **greedy),
    ]
    status, results, _ = batch(lines, "--served-model-name", "mine")
    assert status == 0 and [(one["custom_id"], one["error"]) for one in results] == [("a", None), ("b", None)]
    chat, texts = ChatCompletion.model_validate(bodies(results)[0]), Completion.model_validate(bodies(results)[1])
    with LLM(long_model) as llm:
        params = SamplingParams(temperature=0, max_tokens=6)
        assert chat.choices[0].message.content == llm.chat(HELLO, params)[0].outputs[0].text
        assert [one.text for one in texts.choices] == [one.outputs[0].text for one in llm.generate(["x", "y"], params)]


def test_embeddings_are_not_resumed_under_another_pooling(batch, tmp_path):
    tiny_model(model := tmp_path / "model")
    write_modules(model, ("Pooling", {"pooling_mode": "mean"}))
    lines = [line("a", EMBED, input=["abc", "de"], dimensions=8)]
    status, results, _ = batch(lines, model=model)
    with LLM(model) as llm:
        expected = [result.outputs.embedding[:8] for result in llm.embed(["abc", "de"])]
    assert status == 0
    assert [one.embedding for one in CreateEmbeddingResponse.model_validate(bodies(results)[0]).data] == expected
    write_modules(model, ("Pooling", {"pooling_mode": "cls"}))
    status, kept, messages = batch(lines, model=model)
    assert status == 1 and kept == results and "differs from this one in its model" in messages


def test_a_line_names_an_adapter_and_is_not_resumed_under_a_retrained_one(batch, tmp_path):
    model = tiny_checkpoint(tmp_path / "model")
    _, expected = adapter(model, tmp_path / "lora")
    echo = {"prompt": PROMPT, "max_tokens": 0, "echo": True, "logprobs": 0}
    lines = [line("a", TEXT, model="sql", **echo), line("b", TEXT, **echo)]
    flags = "--lora-modules", f"sql={tmp_path / 'lora'}", "--dtype", "float32"
    status, results, _ = batch(lines, *flags, model=model)
    adapted, plain = (body["choices"][0]["logprobs"]["token_logprobs"][1:] for body in bodies(results))
    assert status == 0 and adapted == pytest.approx(expected, abs=1e-3) != plain
    assert "has 2 of 2 results already" in batch(lines, *flags, model=model)[2]
    adapter(model, tmp_path / "lora", seed=1)
    status, kept, messages = batch(lines, *flags, model=model)
    assert status == 1 and kept == results and "differs from this one in its model" in messages


def test_a_bad_line_gets_its_error_and_the_others_run(batch):
    good = line("good", TEXT, prompt="x", max_tokens=1)
    bad = {
        "not JSON": "{",
        "must be like": [1],
        "line 1 has the same": good,
        "needs a custom_id": line(None, TEXT, prompt="x"),
        "its url": line("a", "/v1/images"),
        "move it into body": good | {"custom_id": "b", "max_tokens": 3},
        "--served-model-name": line("c", TEXT, model="other", prompt="x"),
        "messages": line("d", CHAT),
        "cannot embed": line("e", EMBED, input="x"),
        "not valid Unicode": line("f", TEXT, prompt="\ud800"),
        "temperature": line("g", TEXT, prompt="x", temperature=float("nan")),
    }
    status, (first, *others), messages = batch([good, *bad.values()])
    assert status == 1 and first["response"]["status_code"] == 200 and "11 of 12 lines failed" in messages
    for cause, result in zip(bad, others, strict=True):
        assert cause in result["error"]["message"] and result["response"]["status_code"] in (400, 404)
    assert "has 1 of 12 results already" in batch([good, *bad.values()])[2]


def test_after_kill_9_a_second_run_does_only_the_rest(batch, long_model, tmp_path):
    slow = line("slow", TEXT, prompt=["x", "y"], max_tokens=1500, ignore_eos=True)
    lines = [*(line(str(number), CHAT, messages=HELLO, max_tokens=4) for number in range(5)), slow]
    _, whole, _ = batch(lines, "--seed", "3", output="whole.jsonl")
    (output := tmp_path / "out.jsonl").touch()
    command = ["run-batch", long_model, "-i", tmp_path / "in.jsonl", "-o", output, "--seed", "3"]
    with subprocess.Popen([sys.executable, "-m", "core_engine", *command]) as process:
        try:
            while output.read_text().count("\n") < 5 and process.poll() is None:
                time.sleep(0.005)
        finally:
            process.kill()
    before = output.read_text().splitlines()
    output.write_text(output.read_text() + '{"line": 6, "id": "batch_')

    status, results, messages = batch(lines, "--seed", "3")
    assert status == 0 and "has 5 of 6 results already" in messages and " 3,000 new tokens" in messages
    assert set(before) < set(output.read_text().splitlines())
    assert [body["choices"] for body in bodies(results)] == [body["choices"] for body in bodies(whole)]


def test_samples_may_not_repeat_prompt_logprobs_without_bound(batch):
    scored = {"prompt": [5] * 1000, "max_tokens": 1, "echo": True, "logprobs": 20}
    status, (many, one), _ = batch([line("many", TEXT, **scored, n=128), line("one", TEXT, **scored)])
    assert status == 1 and one["error"] is None
    assert "repeat 2667000 prompt logprobs, and the limit is 2000000" in many["error"]["message"]
