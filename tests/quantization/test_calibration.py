import json

import pytest
from core_engine import ConfigError
from core_engine.plugin import WriteJob
from core_engine.quantize.calibration import OPENINGS, calibration_windows
from core_engine.quantize.order import Order
from core_engine.quantize.texts import read_texts
from transformers import AutoConfig

from tests.tiny import tiny_checkpoint, tiny_tokenizer

TEXTS = ["Déjà vu\u2028again", "two\nlines"]
LINES = [json.dumps({"id": 1, "text": text}, ensure_ascii=False) for text in TEXTS]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("clean.jsonl", "\n".join(LINES) + "\n"),
        ("windows.JSONL", "\ufeff" + "\r\n\r\n".join(LINES) + "\r\n  \r\n"),
        ("strings.ndjson", "\n".join(map(json.dumps, TEXTS))),
        ("chat.jsonl", json.dumps({"messages": [{"role": "user", "content": text} for text in TEXTS]})),
        ("pairs.jsonl", json.dumps({"prompt": TEXTS[0], "completion": TEXTS[1]})),
        ("list.json", json.dumps([{"text": text} for text in TEXTS], indent=2)),
        ("lines.json", "\n".join(LINES)),
        ("joined.jsonl", "\n".join(f"\ufeff{line}" for line in LINES)),
        ("commas.jsonl", ",\n".join(LINES)),
        ("list.jsonl", json.dumps(TEXTS, indent=2)),
        ("jq.json", "\n".join(json.dumps({"text": text}, indent=2) for text in TEXTS)),
        ("calls.jsonl", json.dumps({"messages": [{"content": TEXTS[0]}, {"tool_calls": []}, {"content": TEXTS[1]}]})),
    ],
)
def test_records_read_alike_however_they_were_saved(name, content, tmp_path):
    (tmp_path / name).write_bytes(content.encode())
    assert read_texts(tmp_path / name) == TEXTS


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-32"])
def test_a_file_in_another_unicode_encoding_reads_alike(encoding, tmp_path):
    (tmp_path / "data.jsonl").write_bytes("\r\n".join(LINES).encode(encoding))
    (tmp_path / "notes.txt").write_bytes("Déjà\r\nvu".encode(encoding))
    assert read_texts(tmp_path / "data.jsonl") == TEXTS
    assert read_texts(tmp_path / "notes.txt") == ["Déjà\nvu"]


def test_a_plain_file_is_one_text(tmp_path):
    (tmp_path / "notes.txt").write_bytes("\ufeffone\r\n\r\ntwo\r\n".encode())
    assert read_texts(tmp_path / "notes.txt") == ["one\n\ntwo"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'"fine"\n{"text": ', "line 2, is not JSON"),
        (b'\n{"body": "x"}', "line 2, must hold a string, or an object with one of text"),
        (b'```json\n"fine"\n```', "line 1, is not JSON .a code fence"),
        (b"[" * 100_000, "line 1, is not JSON"),
        (b' \n""\n', "holds no text"),
        (b'"caf\xe9"', "not UTF-8"),
        (None, "cannot be read"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_gives_no_text_is_refused_with_the_place(content, message, tmp_path):
    if content is not None:
        (tmp_path / "data.jsonl").write_bytes(content)
    with pytest.raises(ConfigError, match=message):
        read_texts(tmp_path / "data.jsonl")


@pytest.fixture(scope="module")
def windows(tmp_path_factory):
    folder = str(tiny_checkpoint(tmp_path_factory.mktemp("dense"), max_position_embeddings=96))
    config, tokenizer = AutoConfig.from_pretrained(folder), tiny_tokenizer()
    return lambda **order: calibration_windows(Order(model=folder, method="gptq", **order), config, tokenizer)


def test_a_long_text_is_cut_into_equal_windows_that_the_model_can_take(windows):
    text = " ".join(map(str, range(2000)))
    tokens = tiny_tokenizer().encode(text)
    assert windows(texts=[text], calibration_tokens=200) == [tokens[:96], tokens[96:192]]


def test_short_texts_are_joined_and_too_few_tokens_are_warned_of(windows, caplog):
    (window,) = windows(texts=["Hello world"] * 8)
    assert tiny_tokenizer().decode(window) == "<s>Hello world\n\n" * 8
    assert "512 or more suit this model" in caplog.text


def test_a_word_is_too_little_to_calibrate_on(windows):
    with pytest.raises(ConfigError, match="at least 16"):
        windows(texts=["Hello"])


def test_by_default_the_model_continues_each_opening_the_same_way_every_time(windows):
    written = windows(calibration_tokens=192)
    assert [len(window) for window in written] == [96, 96]
    assert all(
        tiny_tokenizer().decode(w).startswith(f"<s>{o[:30]}") for w, o in zip(written, OPENINGS[:2], strict=True)
    )
    assert written == windows(calibration_tokens=192)


def job(widths, group_size=None):
    return WriteJob(model="", out=None, bits=4, group_size=group_size, input_widths=widths, calibration=())


@pytest.mark.parametrize(("widths", "size"), [((4096, 14336), 128), ((576, 1536), 64), ((96, 128), 32)])
def test_the_default_group_size_is_the_largest_that_divides_every_layer(widths, size):
    assert job(widths).fitting_group_size() == size


def test_a_group_size_that_does_not_divide_is_refused_with_one_that_does():
    with pytest.raises(ConfigError, match="--group-size 64"):
        job((576, 1536), group_size=128).fitting_group_size()
