"""From a text, a pair of texts or token ids to a pooling model's input."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from os.path import commonprefix
from typing import Any

from core_engine.chat.request import ChatRequest
from core_engine.chat.turn import Chat
from core_engine.config.model import ModelDescription
from core_engine.config.pooler import Pooler
from core_engine.config.pooling import PoolingParams
from core_engine.config.sampling import token_ids
from core_engine.contracts.errors import RequestError
from core_engine.contracts.model.spec import ModelSpec
from core_engine.engine.prompts import Prompt, PromptInput, Prompts, check_unicode

_KEYS = ("prompt", "prompt_token_ids", "token_type_ids", "cache_salt")
_PAIR_ROLES = ("query", "document")


@dataclass(frozen=True)
class Pair:
    """A cross-encoder's input."""

    query: str
    document: str
    chat_template: str | None = None
    cache_salt: str = ""


@dataclass(frozen=True)
class PoolingInput(Prompt):
    token_types: list[int] | None = None
    unpooled: int = 0
    """So many tokens at its start are a prompt that the model does not pool."""


class PoolingInputs:
    def __init__(
        self, model: ModelDescription, pooler: Pooler, prompts: Prompts, chat: Chat, max_model_len: int
    ) -> None:
        self._format, self._prompts, self._max_model_len = pooler.text, prompts, max_model_len
        self._chat, self._keeps_end = chat, prompts.tokenizer.truncation_side == "left"
        self._padding_id, self._tokenizer = pooler.padding_id, prompts.tokenizer
        added = model.spec.added_embeddings if isinstance(model.spec, ModelSpec) else None
        self._type_count, self._vocab_size = added.type_count if added else 1, model.vocab_size
        template = str(self._tokenizer.chat_template)
        self._has_pair_template = all(re.search(f"""['"]{role}['"]""", template) for role in _PAIR_ROLES)

    def read(self, given: PromptInput | Pair, params: PoolingParams) -> PoolingInput:
        """`params` are settled."""
        keep = params.truncate_prompt_tokens
        prefix = self._format.prompts[params.prompt_name] if params.prompt_name is not None else ""
        given = {"prompt": given} if isinstance(given, str) else given
        if isinstance(given, Mapping) and (keys := [k for k in given if k not in _KEYS and given[k] is not None]):
            raise RequestError(f"an input has no key {keys[0]!r}; it takes {', '.join(_KEYS)}")
        if isinstance(given, Pair):
            texts = [given.query, given.document]
            read = replace(self._from_texts(texts, prefix, keep, given.chat_template), cache_salt=given.cache_salt)
        elif isinstance(given, Mapping) and given.get("prompt_token_ids") is None:
            text, _, salt = self._prompts.fields(given)
            if text is None:
                raise RequestError("the input has neither a prompt nor prompt_token_ids; give one")
            read = replace(self._from_texts([text], prefix, keep), text=text, cache_salt=salt)
        elif prefix and params.prompt_name != self._format.default_prompt:
            raise RequestError(f"token ids get no prompt, and {params.prompt_name!r} is called for; give text")
        else:
            read = self._from_ids(given, keep)

        ids = token_ids("the input", read.token_ids, self._vocab_size)
        while len(ids) > 1 and ids[-1] == self._padding_id:
            ids.pop()
        if len(ids) <= read.unpooled:
            raise RequestError("the input is empty; give at least one token")
        if len(ids) > self._max_model_len:
            raise RequestError(
                f"the input has {len(ids)} tokens, and max_model_len is {self._max_model_len}; shorten it, or set "
                "truncate_prompt_tokens to -1 to have it cut"
            )
        return replace(read, token_ids=ids, token_types=read.token_types if self._type_count > 1 else None)

    def _from_ids(self, given: Any, keep: int | None) -> PoolingInput:
        """They get no prompt and no special tokens."""
        types = given.get("token_type_ids") if isinstance(given, Mapping) else None
        read = self._prompts.read(given if types is None else {**given, "token_type_ids": None})
        if types is not None:
            types = token_ids("token_type_ids", types, self._type_count)
            if len(types) != len(read.token_ids):
                raise RequestError("token_type_ids must be as long as prompt_token_ids")
        kept = slice(-keep, None) if keep and self._keeps_end else slice(keep)
        return PoolingInput(read.text, read.token_ids[kept], read.cache_salt, types and types[kept])

    def _from_texts(self, texts: list[str], prefix: str, keep: int | None, template: str | None = None) -> PoolingInput:
        for text in texts:
            check_unicode(text)
        if self._format.lower_case:
            prefix, texts = prefix.lower(), [text.lower() for text in texts]
        if keep is None:
            self._prompts.check_length("".join(texts))
        if template or self._format.chat is not None or (len(texts) == 2 and self._has_pair_template):
            return PoolingInput(None, self._through_template(texts, prefix, keep, template), "")

        # As a batch of one, since transformers takes an empty second text for none.
        encoded = self._tokenizer(
            [prefix + texts[0]], texts[1:] or None, return_token_type_ids=True, return_special_tokens_mask=True,
            return_attention_mask=False, verbose=False,
        )  # fmt: skip
        ids, types = encoded["input_ids"][0], encoded["token_type_ids"][0]
        if keep is not None and len(ids) > keep:
            kept = _kept(encoded["special_tokens_mask"][0], types, keep, from_end=self._keeps_end)
            ids, types = [ids[index] for index in kept], [types[index] for index in kept]
        return PoolingInput(None, ids, "", types, 0 if self._format.pools_prompt else self._prefix_length(prefix))

    def _through_template(self, texts: list[str], prefix: str, keep: int | None, template: str | None) -> list[int]:
        variables = dict(self._format.chat or {})
        opens_reply = bool(variables.pop("add_generation_prompt", False))

        def encode(contents: Sequence[str]) -> list[int]:
            roles = _PAIR_ROLES if len(contents) == 2 else ("user",)
            messages = [{"role": role, "content": content} for role, content in zip(roles, contents, strict=True)]
            messages[:0] = [{"role": "system", "content": prefix}] if prefix else []
            request = ChatRequest(
                messages=messages,
                chat_template=template,
                add_generation_prompt=opens_reply,
                chat_template_kwargs=variables,
            )
            return self._chat.render(request).token_ids()

        ids = encode(texts)
        if keep is None or len(ids) <= keep:
            return ids
        if self._keeps_end:
            return ids[-keep:]
        ending = len(commonprefix([encode([filler] * len(texts))[::-1] for filler in ("a", "7")]))  # the model reads it
        _require_room(keep, ending)
        return ids[: keep - ending] + ids[len(ids) - ending :]

    def _prefix_length(self, prefix: str) -> int:
        ids = self._prompts.encode(prefix) if prefix else []
        return len(ids) - bool(ids and ids[-1] in self._tokenizer.all_special_ids)


def _kept(is_special: list[int], types: list[int], keep: int, *, from_end: bool) -> list[int]:
    """The places of the special tokens, and of what is left of each text. Of two texts the longer is cut first."""
    specials = [place for place, special in enumerate(is_special) if special]
    _require_room(keep, len(specials))
    # A decoder's tokenizer may put nothing between the texts.
    runs = groupby(range(len(types)), key=lambda place: None if is_special[place] else types[place])
    *shorter, longest = sorted((sorted(run, reverse=from_end) for kind, run in runs if kind is not None), key=len)
    room = keep - len(specials)
    kept = [place for text in shorter for place in text[: room // 2]]
    return sorted(specials + kept + longest[: room - len(kept)])


def _require_room(keep: int, fixed: int) -> None:
    if keep <= fixed:
        raise RequestError(f"truncate_prompt_tokens must leave room for text beside the model's own {fixed} tokens")
