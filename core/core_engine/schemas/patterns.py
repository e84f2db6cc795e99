"""A schema's `pattern`, which is JavaScript's, for the grammar and for the check of the finished text."""

import re
from collections.abc import Iterable, Iterator

import regex

MAX_UNROLLED = 250_000
"""`regex` writes out each required repetition when it compiles."""
_MOST_LOOK_AHEADS = 8

_ESCAPE = (
    r"\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|\\[pPux]\{[\w=]++\}|\\[pP][A-Z]|\\u\w{4}|\\x\w\w|\\c[A-Za-z]|\\k<\w++>"
    r"|\\[1-9]\d*|\\."
)
_COUNT = r"\{(\d+)(?:,\d*)?\}"
_TOKEN = re.compile(
    rf"{_ESCAPE}|\[(?:\[:\^?[a-z]++:\]|\\.|[^\]\\])*+\]?|\(\?(?:<?[=!]|P?<\w++>|[ims-]*+[:)])|{_COUNT}|.", re.DOTALL
)
_MEMBER = re.compile(rf"{_ESCAPE}|\[:\^?[a-z]++:\]|.", re.DOTALL)
_LOOKS = ("(?=", "(?!", "(?<=", "(?<!")
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", "v": "\v", "0": "\0", "b": "\b"}
_SETS = {
    r"\d": "0-9",
    r"\D": r"\x00-\x2f\x3a-\U0010ffff",
    r"\w": "0-9A-Z_a-z",
    r"\W": r"\x00-\x2f\x3a-\x40\x5b-\x5e\x60\x7b-\U0010ffff",
    r"\s": r"\s",
    r"\S": r"\S",
}
_ANY = r"[\s\S]"


def compiled_apart(pattern: str, flags: int = 0) -> regex.Pattern[str]:
    """For a client's text. Were the library to keep it, memory would grow, and its speed would tell on that client."""
    try:
        return regex.compile(pattern, flags, cache_pattern=False)
    finally:
        regex.purge()  # it notes the text of even a pattern that it does not cache, without a bound


def compiled(patterns: Iterable[str]) -> dict[str, regex.Pattern[str]]:
    """Each pattern whole. Unlike `re`, `regex` searches with a time limit and without the GIL."""
    result, size = {}, 0
    for pattern in patterns:
        try:
            tokens = _tokens(pattern)
            if (size := size + _unrolled(tokens)) > MAX_UNROLLED:
                raise ValueError(f"the schema's repetitions come to over {MAX_UNROLLED} characters; use minLength")
            spelt = "".join(r"\Z" if token == "$" else token for token in tokens)
            result[pattern] = compiled_apart(spelt)
        except (regex.error, ValueError, OverflowError, RecursionError) as error:
            raise ValueError(f"the pattern {pattern!r:.100} cannot be read: {error}") from error
    return result


def for_grammar(pattern: str) -> list[str]:
    """Patterns without look-around that every match of `pattern` matches too. The first is the main one."""
    tokens = _tokens(pattern)
    ahead: list[list[str]] = []
    if "|" not in _outermost(tokens):
        while tokens[:2] == ["^", "(?="] and len(ahead) < _MOST_LOOK_AHEADS:  # from the start, it is a second pattern
            end = _group_end(tokens, 1)
            inside = tokens[2:end]
            ahead.append(["^", "(?:", *inside, ")"] if "|" in _outermost(inside) else ["^", *inside])
            del tokens[1 : end + 1]
    return ["".join(_regular(each)) for each in (tokens, *ahead)]


def whole(pattern: str) -> str:
    """One of `for_grammar`'s patterns, to be matched against all of a text and not searched for."""
    options: list[list[str]] = [[]]
    depth = 0
    for token in (match[0] for match in _TOKEN.finditer(pattern)):
        depth += _depth_change(token)
        if token == "|" and not depth:
            options.append([])
        else:
            options[-1].append(token)
    bodies = [
        "".join(token for token in option if token not in ("^", "$")).join(
            "" if anchor in option else f"{_ANY}*" for anchor in "^$"
        )
        for option in options
    ]
    return "|".join(bodies)


def with_lengths(pattern: str, low: int, high: int | None) -> str:
    """A pattern such as `^[a-z]+$`, held to these lengths. Any other is returned as it is."""
    match _tokens(pattern):
        case ["^", atom, "+" | "*" as repeat, "$"]:
            return f"^{atom}{{{max(low, int(repeat == '+'))},{'' if high is None else high}}}$"
    return pattern


def _tokens(pattern: str) -> list[str]:
    """The pattern's parts, spelt so that Python and Rust read them as JavaScript does."""
    found = [match[0] for match in _TOKEN.finditer(pattern)]
    dot = "." if any(re.fullmatch(r"\(\?[im]*s[ims-]*[:)]", token) for token in found) else r"[^\n\r\u2028\u2029]"
    spellings = {".": dot, r"\A": "^", r"\z": "$", r"\Z": "$"}
    tokens: list[str] = []
    for token in found:
        if token in ("?", "*") and tokens[-1:] == ["("]:
            raise ValueError("it has a kind of group that JSON Schema does not know")
        tokens.append(spellings.get(token) or _respelt(token))
    return tokens


def _respelt(token: str) -> str:
    if token.startswith("["):
        return _character_class(token)
    if token in _SETS:
        return f"[{_SETS[token]}]"
    if token.startswith(r"\k<"):
        return r"\g" + token[2:]
    if token in (r"\b", r"\B") or re.fullmatch(r"\\[1-9]\d*", token):
        return token
    return _member(token) if token[0] == "\\" or token in "{}]" else token


def _character_class(token: str) -> str:
    if not token.endswith("]"):
        raise ValueError("a character class is not closed")
    negated = token.startswith("[^")
    waiting, written = _MEMBER.findall(token[1 + negated : -1])[::-1], ""
    while waiting:
        first = waiting.pop()
        written += _member(first)
        if len(waiting) > 1 and waiting[-1] == "-" and not _is_set(first) and not _is_set(waiting[-2]):
            written += waiting.pop() + _member(waiting.pop())
    return f"[{'^' * negated}{written}]" if written else _ANY if negated else r"[^\s\S]"


def _is_set(member: str) -> bool:
    return member in _SETS or (len(member) > 2 and member.startswith((r"\p", r"\P", "[:")))


def _member(spelling: str) -> str:
    if _is_set(spelling):
        return _SETS.get(spelling, spelling)
    character = spelling[-1]
    if spelling.count(r"\u") == 2:
        character = bytes.fromhex(spelling.replace(r"\u", "")).decode("utf-16-be")
    elif spelling.startswith(r"\c") and len(spelling) == 3:
        character = chr(ord(character) % 32)
    elif len(spelling) > 2:
        character = chr(int(spelling[2:].strip("{}"), 16))
    elif len(spelling) == 2 and character.isascii() and character.isalnum():
        if character not in _CONTROLS:
            raise ValueError(f"{spelling} is not an escape of JSON Schema's patterns")
        character = _CONTROLS[character]
    elif spelling == "\\":
        raise ValueError("it ends inside an escape")
    if character.isalnum():
        return character
    return f"\\x{ord(character):02x}" if character.isascii() else f"\\U{ord(character):08x}"


def _depth_change(token: str) -> int:
    return token.startswith("(") - (token[0] in "()" and token.endswith(")"))


def _group_end(tokens: list[str], start: int) -> int:
    depth = 0
    for index in range(start, len(tokens)):
        if not (depth := depth + _depth_change(tokens[index])):
            return index
    raise ValueError("a group is not closed")


def _outermost(tokens: list[str]) -> Iterator[str]:
    depth = 0
    for token in tokens:
        if not (depth := depth + _depth_change(token)):
            yield token


def _regular(tokens: list[str]) -> Iterator[str]:
    """Leaves out assertions, and lets a back-reference be any text."""
    resume = 0
    for index, token in enumerate(tokens):
        if index < resume or token in (r"\b", r"\B"):
            continue
        if token in _LOOKS:
            resume = _group_end(tokens, index) + 1
        elif re.match(r"\\[1-9g]", token):
            yield f"(?:{_ANY}*)"
        else:
            yield "(?:" if token.startswith(("(?<", "(?P<")) else token


def _unrolled(tokens: list[str]) -> int:
    sizes, last = [0], 0
    for token in tokens:
        if (change := _depth_change(token)) > 0:
            sizes.append(0)
        elif count := re.fullmatch(_COUNT, token):
            sizes[-1] += last * int(count[1])
            last *= int(count[1]) + 1
        elif token == "+":
            sizes[-1] += last
            last *= 2
        elif token not in "?*":
            last = sizes.pop() if change and len(sizes) > 1 else 1
            sizes[-1] += last
        if sizes[-1] > MAX_UNROLLED:
            break
    return sum(sizes)
