"""Small tokenizers of each kind, and a conversation with a place for any text."""

import string

from core_engine import SamplingParams
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.tiny import tiny_tokenizer

ENDS = ["<s>", "</s>"]
_LETTERS = ["▁", "é", *string.printable.strip(), "\n"]
_MERGES = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("<", "|"), ("e", "r"), ("\n", "\n")]


def byte_level():
    return tiny_tokenizer().backend_tokenizer


def metaspace():
    """As Llama 2's and Mistral's: only the very start of a text gets a space."""
    pieces = [*ENDS, "<unk>", *_LETTERS, *map("".join, _MERGES)]
    tokenizer = Tokenizer(models.BPE({piece: id for id, piece in enumerate(pieces)}, _MERGES, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.decoder = decoders.Metaspace(prepend_scheme="first")
    return tokenizer


def unigram():
    """Its control tokens are pieces of the model too, and the likeliest."""
    controls = [(piece, 0.0) for piece in (*ENDS, "<unk>", "<|im_start|>", "<|im_end|>")]
    tokenizer = Tokenizer(models.Unigram([*controls, *((p, -5.0) for p in [*_LETTERS, *map("".join, _MERGES)])], 2))
    tokenizer.normalizer = normalizers.NFKC()
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer.decoder = decoders.Metaspace(prepend_scheme="first")
    return tokenizer


def save_tokenizer(folder, backend, template, special, added=()):
    backend.add_special_tokens([*ENDS, *special])
    backend.add_tokens([AddedToken(token, normalized=False) if isinstance(token, str) else token for token in added])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return str(folder)


class Oracle:
    """transformers renders the template, and `tokenizers` reads tokenizer.json."""

    def __init__(self, folder):
        self._templates = PreTrainedTokenizerFast.from_pretrained(folder)
        self.tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")

    def text(self, messages, chat_template_kwargs=None, **options):
        options = {"add_generation_prompt": not options.get("continue_final_message"), **options}
        return self._templates.apply_chat_template(messages, tokenize=False, **options, **chat_template_kwargs or {})

    def ids(self, messages, **options):
        return self.tokenizer.encode(self.text(messages, **options), add_special_tokens=False).ids

    def decode(self, ids):
        return self.tokenizer.decode(ids, skip_special_tokens=False)

    def markers(self, ids):
        added = self.tokenizer.get_added_tokens_decoder()
        return [added[id].content for id in ids if id in added]


def prompt_ids(llm, messages, **options):
    return llm.chat(messages, SamplingParams(max_tokens=1), use_tqdm=False, **options)[0].prompt_token_ids


def user(content):
    return {"role": "user", "content": content}


def tool(description="Looks up the weather.", name="weather", argument="city"):
    properties = {argument: {"type": "string", "description": "Its name."}}
    parameters = {"type": "object", "properties": properties, "required": [argument]}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def call(arguments, name="weather"):
    made = {"id": "call12345", "type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [made]}


def result(content):
    return {"role": "tool", "tool_call_id": "call12345", "name": "weather", "content": content}
