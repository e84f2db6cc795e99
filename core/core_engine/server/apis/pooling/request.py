"""The bodies of the pooling routes: OpenAI's for embeddings, Cohere's and Jina's for reranking, and vLLM's."""

from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal

from pydantic import AliasChoices, ConfigDict, Field, StrictInt

from core_engine.server.fields import Body, Items, QueuedRequest, one_complaint
from core_engine.server.foreign_fields import Unsupported
from core_engine.server.settings import MAX_PROMPTS

_SOME = Field(min_length=1, max_length=MAX_PROMPTS)
_NO_IDS = f"give a string, or from 1 to {MAX_PROMPTS} strings"
_PROMPT = Unsupported("use prompt_name, or put the instruction into the text")
_CUT = Unsupported("use truncate_prompt_tokens", (0, False))
_FLOATS = "vectors are little-endian float32"

Texts = str | Annotated[Items[str], _SOME]


class PoolingRequest(QueuedRequest):
    unsupported: ClassVar[Mapping[str, Unsupported]] = {
        "add_special_tokens": Unsupported("give token ids", (True,)),
        "chat_template": Unsupported("a request cannot supply a template; start the server with --chat-template"),
        "chat_template_kwargs": _PROMPT,
        "embed_dtype": Unsupported(_FLOATS, ("float32",)),
        "embedding_type": Unsupported("use encoding_format", ("float",)),
        "endianness": Unsupported(_FLOATS, ("little", "native")),
        "input_type": _PROMPT,
        "instruction": _PROMPT,
        "late_chunking": Unsupported("each input is read alone", (False,)),
        "max_chunks_per_doc": _CUT,
        "max_tokens_per_doc": _CUT,
        "max_tokens_per_query": _CUT,
        "messages": Unsupported("give the text as input"),
        "normalized": Unsupported("use normalize", ()),
        "output_dimension": Unsupported("use dimensions"),
        "padding": Unsupported("inputs are never padded", ("do_not_pad",)),
        "rank_fields": Unsupported("give each document as its text", ([], ["text"])),
        "raw_scores": Unsupported("use use_activation", (False,)),
        "stream": Unsupported("the answer comes whole", (False,)),
        "task": _PROMPT,
        "truncate": _CUT,
        "truncation_side": Unsupported("the checkpoint's tokenizer says which side is cut"),
    }
    harmless: ClassVar[frozenset[str]] = frozenset(("mm_processor_kwargs", "media_io_kwargs"))

    truncate_prompt_tokens: int | None = None
    dimensions: StrictInt | None = None
    use_activation: bool | None = Field(None, validation_alias=AliasChoices("use_activation", "activation"))
    prompt_name: str | None = None


class InputRequest(PoolingRequest):
    input: Texts | Annotated[Items[StrictInt], Field(min_length=1)] | Annotated[Items[Items[StrictInt]], _SOME]

    _explain_input = one_complaint("input", f"{_NO_IDS}, or token ids in their place")


class EmbeddingRequest(InputRequest):
    encoding_format: Literal["float", "base64"] = "float"
    normalize: bool | None = None


class ScoreRequest(PoolingRequest):
    queries: Texts = Field(validation_alias=AliasChoices("queries", "text_1", "data_1"))
    documents: Texts = Field(validation_alias=AliasChoices("documents", "text_2", "data_2", "items"))

    _explain_queries = one_complaint("queries", _NO_IDS)
    _explain_documents = one_complaint("documents", _NO_IDS)


class Document(Body):
    model_config = ConfigDict(extra="ignore")

    text: str


class RerankRequest(PoolingRequest):
    query: str
    documents: Annotated[Items[str | Document], _SOME]
    top_n: Annotated[int, Field(ge=0)] = 0
    """0 is all."""
    return_documents: bool = True

    _explain_documents = one_complaint("documents", f'give from 1 to {MAX_PROMPTS} strings or {{"text": "..."}}')
