"""Keeps a conversation's text from becoming control tokens, which only the template may write.

Before rendering, a secret guard goes inside each spelling of a control token. So the template does not act on it, and
afterwards every whole spelling is the template's own. The guard is all digits, which no filter or escape changes.
"""

import re
import secrets
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from itertools import groupby
from typing import Any

_LOOKS_LIKE_CONTROL = re.compile(r"<[|\N{FULLWIDTH VERTICAL LINE}].+>")
_LOOKS_LIKE_MARKUP = re.compile(r"<.+>|\[.+\]")
_DELETION = re.compile(r"""replace\(\s*(['"])([^'"\\]+)\1\s*,\s*(?:''|"")""")


class ControlTokens:
    def __init__(self, tokenizer: Any, template: str) -> None:
        self._tokenizer = tokenizer
        self._added = dict(tokenizer.added_tokens_decoder)
        self._ids = {token.content: id for id, token in self._added.items() if _is_control(token, template)}
        self._guard = str(10**29 + secrets.randbelow(9 * 10**29))
        self._whole = re.compile(_any_of(self._ids))
        # A spelling that is cut off by the end of a text could be completed by the next.
        begun = _any_of([spelling for spelling in self._ids if spelling[0] in "<["], cut_off=True)
        self._start = re.compile(f"(?=({self._whole.pattern}|{begun})).", re.DOTALL)
        # Where a template deletes a switch such as /no_think, the text on its two sides could join into a spelling.
        self._deleted = {word for _, word in _DELETION.findall(template)}
        self._any_start = re.compile(f"(?=({self._whole.pattern}|[<[])).", re.DOTALL)

    def guarded(self, value: Any, but: Collection[str] = ()) -> Any:
        """A copy of a text, or of JSON data, that spells no control token `but` these."""
        if isinstance(value, str):
            return self._guarded_text(value, tuple(but))
        if isinstance(value, Mapping):
            return {self._guarded_key(key): self.guarded(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.guarded(item) for item in value]
        return self.guarded(value.model_dump()) if hasattr(value, "model_dump") else value

    def text(self, rendered: str) -> str:
        return rendered.replace(self._guard, "")

    def encode(self, rendered: str) -> list[int]:
        """The tokenizer's own ids, had it not known the guarded spellings as tokens."""
        text, written = self.text(rendered), self._whole.findall(rendered)
        if self._whole.findall(text) == written:
            ids = self._usual_ids(text)
            # A normalizer can make a spelling out of other characters, such as full-width ones.
            controls = set(self._ids.values()) - {self._tokenizer.unk_token_id}
            if sum(id in controls for id in ids) <= len(written):
                return ids
        if not hasattr(self._tokenizer, "backend_tokenizer"):
            return [id for piece in rendered.split(self._guard) for id in self._usual_ids(piece)]
        twin, real_ids = self._twin
        text = self.text(self._whole.sub(lambda found: self._secret_name(self._ids[found[0]]), rendered))
        ids = []
        for id in twin.encode_batch_fast([text], add_special_tokens=False)[0].ids:
            ids += real_ids.get(id, (id,))
        return ids

    def _usual_ids(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def _guarded_text(self, text: str, but: tuple[str, ...]) -> str:
        def guard(found: re.Match[str]) -> str:
            is_kept = found[1] in but or (len(found[1]) == 1 and text.startswith(but, found.start()))
            return found[0] if is_kept else found[0] + self._guard

        may_join = any(word in text for word in (*self._deleted, *but))  # templates cut old reasoning out, too
        return (self._any_start if may_join else self._start).sub(guard, text)

    def _guarded_key(self, key: Any) -> Any:
        """Some templates write a schema's keys as tags."""
        if isinstance(key, str) and not key.isidentifier() and f"<{key}>" in self._ids:
            return key + self._guard
        return self.guarded(key) if isinstance(key, str) else key

    def _secret_name(self, id: int) -> str:
        return f"<{id}:{int(self._guard):x}>"

    @cached_property
    def _twin(self) -> tuple[Any, dict[int, list[int]]]:
        """A tokenizer that knows the control tokens only by secret names, and what its ids stand for."""
        from tokenizers import AddedToken, Tokenizer

        backend = self._tokenizer.backend_tokenizer
        twin = Tokenizer(backend.model)
        twin.normalizer, twin.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
        tokens = dict(self._added)
        for id in self._ids.values():
            strips = {"lstrip": tokens[id].lstrip, "rstrip": tokens[id].rstrip}
            tokens[id] = AddedToken(self._secret_name(id), normalized=False, **strips)
        twin.add_tokens(list(tokens.values()))
        real_ids: dict[Any, list[int]] = {twin.token_to_id(token.content): [id] for id, token in tokens.items()}
        # A model that has a control token among its own pieces, as Unigram does, would still find it in plain text.
        for spelling, id in self._ids.items():
            if backend.model.id_to_token(id) == spelling and id != self._tokenizer.unk_token_id:
                real_ids[id] = [piece.id for character in spelling for piece in backend.model.tokenize(character)]
        return twin, real_ids


def _is_control(token: Any, template: str) -> bool:
    """Not every one is marked special. The other added tokens are vocabulary, such as words and runs of spaces."""
    spelling = token.content
    if len(spelling.strip()) < 2 or spelling.strip().isalnum():
        return False
    is_written = spelling in template and _LOOKS_LIKE_MARKUP.fullmatch(spelling)
    return bool(token.special or is_written or _LOOKS_LIKE_CONTROL.fullmatch(spelling))


def _any_of(words: Iterable[str], *, cut_off: bool = False) -> str:
    """A pattern for the longest of the words. It branches by letter, so thousands of words cost no more than a few."""

    def branches(endings: Iterable[str]) -> list[str]:
        groups = groupby(sorted(endings, reverse=True), key=lambda ending: ending[:1])
        return [first and re.escape(first) + rest([ending[1:] for ending in group]) for first, group in groups]

    def rest(endings: list[str]) -> str:
        options = branches(endings) + [r"\s*\Z"] * cut_off
        return options[0] if len(options) == 1 else f"(?:{'|'.join(options)})"

    return "|".join(branches(words)) or "(?!)"
