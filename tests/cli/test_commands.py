import io
import json
import signal
import subprocess
import sys

import pytest
from core_engine.cli.main import main

from tests.tiny import SMOLLM2, tiny_checkpoint

GREEDY = ["--temperature", "0", "--max-tokens", "4"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(tiny_checkpoint(tmp_path_factory.mktemp("model")))


def test_help_and_import_need_no_heavy_library():
    script = (
        "import sys; from core_engine.cli.main import build_parser; build_parser().format_help();"
        "print(sorted({'torch', 'transformers', 'fastapi'} & sys.modules.keys()))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_smollm2_answers_in_under_1200_megabytes():
    script = (
        "import sys; from core_engine.cli.main import main; main(sys.argv[1:]);"
        "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    command = [sys.executable, "-c", script, "generate", SMOLLM2, "The capital of France is", "--device=cpu", *GREEDY]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout.startswith(" Paris.")
    assert int(done.stdout.split()[-1]) * 1024 < 1.2e9
    assert all(part in done.stderr for part in ("attention: cpu", "kernels: cpu", "cache:", "tokens/s"))


def test_flags_take_either_spelling_and_stand_anywhere(model, capsys):
    assert main(["generate", model, "one", "two", *GREEDY, "--max-model-len", "64"]) == 0
    expected = capsys.readouterr().out
    assert main(["generate", "--max_model_len=64", "one", "--model", model, *GREEDY, "two"]) == 0
    assert capsys.readouterr().out == expected


def test_an_input_file_gives_a_result_for_each_line_and_names_the_bad_ones(model, tmp_path, capsys):
    lines = [
        '{"prompt": "one\u2028two", "id": "first", "max_tokens": 30, "ignore_eos": true}',
        "",
        '{"messages": [{"role": "user", "content": "hi"}]}',
        "{oops",
        '{"prompt": "a", "temprature": 1}',
        '{"prompt": ""}',
        "[" * 100_000,
        '{"prompt": "a", "structured_outputs": {"regex": "("}}',
        '{"prompt": "a", "max_tokens": "many"}',
        '{"prompt_token_ids": [5], "prompt": null, "n": 2, "logprobs": 1, "temperature": null, "max_tokens": null}',
    ]
    (file := tmp_path / "in.jsonl").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    assert main(["generate", model, "--input", str(file), *GREEDY]) == 1
    out, err = capsys.readouterr()
    results = [json.loads(line) for line in out.splitlines()]
    assert [(result["line"], "error" in result) for result in results] == [
        (line, 4 <= line <= 9) for line in (1, *range(3, 11))
    ]
    assert (results[0]["id"], len(results[0]["outputs"][0]["token_ids"])) == ("first", 30)
    one, other = (output["token_ids"] for output in results[-1]["outputs"])
    assert one == other and len(one) == 4 and "line 8: " in err
    assert "line 4: it is not JSON" in err and "line 5: there is no parameter 'temprature'" in err


@pytest.mark.parametrize(
    ("words", "message"),
    [(["", *GREEDY], "empty"), (["a", "--top-p", "7"], "top_p"), (["--input", "absent.jsonl"], "cannot read")],
)
def test_a_mistake_exits_1_with_its_cause(model, capsys, words, message):
    assert main(["generate", model, *words]) == 1
    out, err = capsys.readouterr()
    assert message in err and not out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "COMMAND"),
        (["generate"], "MODEL"),
        (["generate", "m"], "--input"),
        (["bench", "m", "--rate=2"], "needs --url"),
        (["chat", "m", "--dtyp=a"], "--dtype?"),
    ],
)
def test_wrong_usage_exits_2(capsys, words, message):
    with pytest.raises(SystemExit) as stopped:
        main(words)
    assert stopped.value.code == 2 and message in capsys.readouterr().err


def test_ctrl_c_ends_without_a_traceback(model):
    command = [sys.executable, "-m", "core_engine", "generate", model, "--input", "-", "--max-num-seqs", "1"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdin.write(b'{"prompt": "a", "max_tokens": 400, "ignore_eos": true}\n' * 500)
        process.stdin.close()
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        process.stdout.read()
        errors = process.stderr.read().decode()
    assert process.returncode == 130 and errors.endswith("Interrupted.\n") and "Traceback" not in errors


def test_chat_remembers_the_conversation_until_it_is_cleared(model, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("hi\n\nhi\n" + "x" * 2000 + "\n/clear\nhi\n"))
    assert main(["chat", model, *GREEDY]) == 0
    err = capsys.readouterr().err
    first, second, third = (int(line[1:].split()[0]) for line in err.splitlines() if line.startswith("["))
    assert first == third < second and "max_model_len is 512" in err


def test_bench_reports_every_figure(model, capsys):
    assert main(["bench", model, "--rounds", "1", "--json", "--max-model-len", "32"]) == 0
    figures = json.loads(capsys.readouterr().out)
    assert {name.split()[0].strip(",") for name in figures} == {"decode", "prefill", "batch", "latency"}
    assert all(value > 0 for value in figures.values())
