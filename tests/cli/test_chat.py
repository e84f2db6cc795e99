import io
import os
import pty
import subprocess
import sys

import pytest
from core_engine.cli.main import main

from tests.chat.replies import PLAIN, tokenizer_for
from tests.tiny import tiny_checkpoint

THINKS = PLAIN + "assistant: <think>{# </think> #}"
FLAGS = ["--temperature=0", "--thinking-token-budget=4", '--structured-outputs={"choice": ["yes"]}']


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    folder = tiny_checkpoint(tmp_path_factory.mktemp("thinker"), vocab_size=512)
    tokenizer_for(THINKS).save_pretrained(folder)
    return str(folder)


def test_commands_are_not_sent_to_the_model_and_reasoning_is_shown_apart(thinker, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("\ufeff/help\r\n/hlep\nhi\n//help\n/usr is full\n/BYE\nunread\n"))
    assert main(["chat", thinker, *FLAGS]) == 0
    out, err = capsys.readouterr()
    assert out == "yes\n" * 3 and err.count("Thinking:\n") == 3
    assert err.count("forget the conversation") == 2 and "There is no command /hlep" in err


@pytest.mark.slow
def test_a_terminal_has_line_editing_and_history(thinker):
    def read_until(text):
        shown = b""
        while text not in shown:
            shown += os.read(ours, 4096)
        return shown

    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "core_engine", "chat", thinker, *FLAGS]
    with subprocess.Popen(
        command, stdin=theirs, stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm"}
    ) as run:
        os.close(theirs)
        try:
            read_until(b"> ")
            for keys in (b"hel\x01/\x05p\r", b"\x1b[A\r"):  # Ctrl-A and Ctrl-E; then the arrow up
                os.write(ours, keys)
                assert b"no command" not in read_until(b"to the model\r\n> ")
            os.write(ours, b"/bye\r")
            assert run.wait(60) == 0
        finally:
            run.kill()
            os.close(ours)
