import hashlib
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest
from core_engine.cli.main import main
from core_engine.engine.progress import Progress

from tests.tiny import tiny_checkpoint

FLAGS = ["--max-tokens", "3", "--ignore-eos", "--seed", "1"]
LINES = [{"prompt": f"count {number}", "id": number} for number in range(1, 7)]
SLOW_FIRST = [{"prompt": "slow", "max_tokens": 60_000}, *({"prompt": f"quick {n}"} for n in range(200))]


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def whole(generate, output):
    """The lines of one whole run, which are left in `output`."""
    assert generate(LINES, *FLAGS, "--output", output).status == 0
    return output.read_bytes().splitlines(keepends=True)


@pytest.fixture
def signal_after(monkeypatch):
    """Sends a signal as the engine hands over its nth result. Each is to end the command as Ctrl-C does."""
    usual = {number: signal.signal(number, signal.default_int_handler) for number in (signal.SIGTERM, signal.SIGHUP)}

    def arrange(count, number=signal.SIGINT):
        add, results = Progress.add, itertools.count(1)

        def add_and_signal(progress, outcome):
            add(progress, outcome)
            if next(results) == count:
                signal.raise_signal(number)

        monkeypatch.setattr(Progress, "add", add_and_signal)

    yield arrange
    for number, handler in usual.items():
        signal.signal(number, handler)


def numbers(path):
    return [json.loads(line)["line"] for line in path.read_bytes().split(b"\n")[:-1]]


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_a_signal_while_line_1_is_slow_still_writes_the_200_that_are_done_in_order(generate, signal_after, name):
    signal_after(200, getattr(signal, name))
    run = generate(SLOW_FIRST, *FLAGS)
    assert run.status == 130
    assert [(result["line"], result["prompt"]) for result in run.results] == [(n + 2, f"quick {n}") for n in range(200)]


def test_ctrl_c_leaves_every_finished_line_in_the_file(generate, signal_after, output):
    signal_after(200)
    run = generate(SLOW_FIRST, *FLAGS, "--output", output)
    assert (run.status, run.out, sorted(numbers(output))) == (130, "", list(range(2, 202)))


def test_ctrl_c_among_typed_prompts_says_which_one_has_no_text(long_model, signal_after, capsys):
    signal_after(1)
    nearly_full = "7" * 2047
    assert main(["generate", long_model, "a", nearly_full, "--max-model-len=2049", "--max-tokens=3000", "--ignore-eos"])
    out, err = capsys.readouterr()
    assert out.endswith("\n") and "prompt 1: it was interrupted" in err and "prompt 2" not in err


def test_the_file_ends_in_the_order_of_the_input_with_what_standard_output_would_get(generate, output):
    lines = [{"prompt": "slow", "max_tokens": 20}, *LINES]
    assert generate(lines, *FLAGS, "--output", output).out == ""
    written = [json.loads(line) for line in output.read_text().splitlines()]
    assert len({result.pop("run") for result in written}) == 1
    assert written == generate(lines, *FLAGS).results and numbers(output) == list(range(1, 8))
    assert sorted(path.name for path in output.parent.iterdir()) == ["in.jsonl", "out.jsonl"]


@pytest.mark.slow
def test_after_kill_9_a_second_run_does_only_the_rest(generate, long_model, output, tmp_path):
    lines = [{"prompt": "slow", "max_tokens": 1500}, *LINES]
    generate(lines, *FLAGS, "--output", tmp_path / "whole.jsonl")
    output.touch()
    command = ["generate", long_model, "--input", tmp_path / "in.jsonl", *FLAGS, "--output", output]
    with subprocess.Popen([sys.executable, "-m", "core_engine", *command]) as process:
        try:
            while len(numbers(output)) < len(LINES) and process.poll() is None:
                time.sleep(0.005)
            process.send_signal(signal.SIGSTOP)
            rival = generate(lines, *FLAGS, "--output", output)
        finally:
            process.kill()
    assert sorted(numbers(output)) == [2, 3, 4, 5, 6, 7]
    assert rival.status == 1 and "another run is writing" in rival.err

    run = generate(lines, *FLAGS, "--output", output)
    assert run.status == 0 and "has 6 of 7 results already" in run.err and " 1,500 new tokens" in run.err
    assert output.read_bytes() == (tmp_path / "whole.jsonl").read_bytes()


@pytest.mark.parametrize(
    ("end", "finished"),
    [
        (lambda line: b"", 2),
        (lambda line: line[:3], 2),
        (lambda line: line[:-9], 2),
        (lambda line: line[:-1], 3),
        (lambda line: bytes(len(line)), 2),
    ],
    ids=["clean", "torn early", "torn late", "no line end", "zeros"],
)
def test_a_file_that_was_cut_off_ends_as_that_of_one_whole_run(generate, output, whole, end, finished):
    output.write_bytes(whole[4] + whole[1] + end(whole[2]))
    run = generate(LINES, *FLAGS, "--output", output)
    assert run.status == 0 and f" {3 * (6 - finished)} new tokens" in run.err
    assert output.read_bytes() == b"".join(whole)


def test_a_finished_file_is_left_as_it_is_and_nothing_is_generated(generate, output, whole):
    run = generate(LINES, *FLAGS, "--output", output)
    assert (run.status, run.err) == (0, f"{output} has 6 of 6 results already\n")
    assert output.read_bytes() == b"".join(whole)


def test_a_line_that_failed_is_tried_again_and_written_once(generate, output):
    for _ in range(2):
        run = generate(["a", "", "b"], *FLAGS, "--output", output)
        assert run.status == 1 and "line 2: the prompt is empty" in run.err and numbers(output) == [1, 2, 3]
    assert "has 2 of 3 results already" in run.err


@pytest.mark.parametrize(
    ("lines", "flags", "part"),
    [
        ([*LINES[:-1], {"prompt": "other", "id": 6}], [], "input"),
        (LINES[::-1], [], "input"),
        (LINES, ["--temperature", "0.5"], "settings"),
        (LINES, ["--seed", "2"], "settings"),
        (LINES, ["--dtype", "bfloat16"], "settings"),
        (LINES, ["--generation-config", "vllm"], "settings"),
    ],
)
def test_another_input_or_setting_is_refused(generate, output, whole, lines, flags, part):
    output.write_bytes(kept := whole[0] + whole[1][:20])
    run = generate(lines, *FLAGS, *flags, "--output", output)
    assert run.status == 1 and f"differs from this one in its {part};" in run.err and output.read_bytes() == kept


@pytest.mark.parametrize("changed", ["model.safetensors", "chat_template.jinja", "generation_config.json"])
def test_another_model_in_the_same_folder_is_refused(generate, long_model, output, tmp_path, changed):
    model = shutil.copytree(long_model, tmp_path / "model")
    generate(LINES, *FLAGS, "--output", output, model=model)
    if changed == "model.safetensors":
        shutil.copy(tiny_checkpoint(tmp_path / "other", seed=1) / changed, model)
    else:
        (model / changed).write_text('{"top_k": 5}')
    run = generate(LINES, *FLAGS, "--output", output, model=model)
    assert run.status == 1 and "differs from this one in its model;" in run.err


def test_a_run_goes_on_with_a_moved_model_less_memory_and_an_input_saved_again(
    generate, long_model, output, whole, tmp_path
):
    output.write_bytes(whole[3])
    model = shutil.copytree(long_model, tmp_path / "moved")
    (model / "README.md").write_text("Moved.")
    saved_again = json.dumps(LINES, indent=2).encode("utf-16")
    assert generate(saved_again, *FLAGS, "--max-num-seqs=1", "--output", output, model=model).status == 0
    assert output.read_bytes() == b"".join(whole)


@pytest.mark.parametrize(
    "content",
    [b"my notes", b'{"prompt": "a"}\n', b'{"line": 1, "text": "a"}', b'{"line": 1, "te\n', b"[1]\n", bytes(9)],
)
def test_a_file_that_something_else_wrote_is_refused_and_kept(generate, output, content):
    output.write_bytes(content)
    run = generate(LINES, "--output", output)
    assert run.status == 1 and "no result of this command" in run.err and output.read_bytes() == content


@pytest.mark.parametrize(("name", "cause"), [(".", "no regular file"), ("absent/out", "cannot write")])
def test_a_place_that_cannot_be_written_is_refused_before_anything_is_generated(generate, tmp_path, name, cause):
    run = generate(LINES, "--output", tmp_path / name)
    assert run.status == 1 and cause in run.err and "Generating" not in run.err and "is kept" not in run.err


def test_a_file_of_the_first_release_with_output_still_resumes(generate, output, tmp_path):
    """`run` is a stored format: if this fails, users' unfinished files are refused. Do not update the digests."""
    config = '{"model_type": "llama", "dtype": "bfloat16"}'
    files = {"config.json": config, "model.safetensors": "weights", "tokenizer.json": "{}"}
    (model := tmp_path / "model").mkdir()
    for name, content in files.items():
        (model / name).write_text(content)
    stored = "5845325871b5-e6c402d26fe7-8ef02a772acd"
    output.write_text(json.dumps({"line": 1, "text": " vu", "run": stored}) + "\n")

    flags = ["--temperature=0.5", "--stop=.", "--seed=7", "--max-num-seqs=2"]
    run = generate([{"prompt": "Déjà", "id": 1}], *flags, "--output", output, model=model)
    assert (run.status, run.err) == (0, f"{output} has 1 of 1 results already\n")

    parts = [
        [[1, {"prompt": "Déjà", "id": 1}]],
        [{name: hashlib.sha256(content.encode()).hexdigest() for name, content in files.items()}, None, None],
        [["dtype", "bfloat16"], ["seed", 7], ["stop", ["."]], ["temperature", 0.5]],
    ]
    assert stored == "-".join(hashlib.sha256(json.dumps(part).encode()).hexdigest()[:12] for part in parts)


def test_the_input_is_not_taken_for_an_output_to_delete(generate, tmp_path):
    run = generate(LINES, "--output", tmp_path / "in.jsonl")
    assert run.status == 1 and "are the same file" in run.err and "delete" not in run.err


def test_a_pipe_is_no_file_to_resume(generate):
    ends = os.pipe()
    run = generate(LINES, "--output", f"/dev/fd/{ends[1]}")
    for end in ends:
        os.close(end)
    assert run.status == 1 and "no regular file" in run.err


def test_other_code_in_a_trusted_folder_is_another_model(generate, long_model, output, tmp_path):
    model = shutil.copytree(long_model, tmp_path / "model")
    for code, status in (("a = 1", 0), ("a = 2", 1)):
        (model / "tokenization_mine.py").write_text(code)
        assert generate(LINES, *FLAGS, "--trust-remote-code", "--output", output, model=model).status == status
