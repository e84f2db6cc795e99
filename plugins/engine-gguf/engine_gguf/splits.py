"""How each byte-level vocabulary cuts a text into words. A file has only a name for it, in tokenizer.ggml.pre."""

from dataclasses import dataclass

_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_SUFFIX = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_DIGIT, _DIGITS, _TRIPLE = r"\p{N}", r"\p{N}{1,3}", "[0-9]{3}"
_EASTERN = "[\u0800-\u9fa5\uac00-\ud7ff]+"


@dataclass(frozen=True)
class Split:
    patterns: tuple[str, ...]
    """Each cuts the pieces that the one before it left."""
    whole_words: bool = False
    """A word that the vocabulary has is one token, whatever the merges would make of it."""
    bos: bool = False
    """Unless the file says otherwise."""


def _by_letters(number: str, letter: str = r"\p{L}") -> str:
    return rf"{_SUFFIX}|{_LEAD}[{letter}]+|{number}| ?[^\s{letter}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(number: str, suffix: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_DEEPSEEK_V3 = (
    _DIGITS,
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    rf"[!-/:-@\[-`{{-~][A-Za-z]+|[^\r\n\p{{L}}\p{{P}}\p{{S}}]?[\p{{L}}\p{{M}}]+| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}",
)
_LEFT_OUT = (
    "\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8a\u2d00-\u2d2d\ua790-\uab68\U00010570-\U000105bc\U00016e40-\U0001df2a"
)
"""The letters with a case that DeepSeek's first vocabulary does not take for letters."""
_DEEPSEEK_LLM = (
    r"[\r\n]",
    rf"\s?[\p{{Lu}}\p{{Ll}}\p{{Lt}}&&[^{_LEFT_OUT}]]+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+\z",
    _EASTERN,
    r"\p{N}+",
)
_KIMI = (
    rf"\p{{Han}}+|{_by_case(_DIGITS, f'{_SUFFIX}?')}".replace(r"\p{M}]", r"\p{M}&&[^\p{Han}]]").replace("/]", "]"),
)
_BY_NAMES = {
    "default": Split((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", _TRIPLE)),
    "falcon": Split((r"[\p{P}$+<=>^~|`]+", _GPT2, _TRIPLE)),
    "gpt-2 phi-2 mpt olmo jais trillion granite-docling exaone4 gigachat a.x-4.0 mellum": Split((_GPT2,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": Split((_DIGIT, _GPT2)),
    "llama3 llama-v3 llama-bpe falcon3 falcon-h1 midm-2.0 lfm2": Split((_by_letters(_DIGITS),), True, True),
    "dbrx smaug-bpe chatglm-bpe": Split((_by_letters(_DIGITS),)),
    "glm4 glm5": Split((_by_letters(_DIGITS),), True),
    "minicpm5": Split((_DIGITS, _by_letters(r"\p{N}+")), True),
    "qwen2 deepseek-r1-qwen kormo megrez stablelm2 hunyuan solar-open": Split((_by_letters(_DIGIT),)),
    "qwen35": Split((_by_letters(_DIGIT, r"\p{L}\p{M}"),)),
    "tekken pixtral": Split((_by_case(_DIGIT),), True, True),
    "gpt-4o llama4 kanana2 minimax-m2": Split((_by_case(_DIGITS, f"{_SUFFIX}?"),)),
    "deepseek-coder": Split((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _EASTERN, _DIGIT)),
    "deepseek-llm": Split(_DEEPSEEK_LLM),
    "deepseek-v3 hunyuan-dense joyai-llm": Split(_DEEPSEEK_V3),
    "kimi-k2": Split(_KIMI),
}
SPLITS = {name: split for names, split in _BY_NAMES.items() for name in names.split()}
