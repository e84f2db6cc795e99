"""What the operator chooses, and the limits that no request may pass."""

import ssl
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from core_engine.chat.request import ChatSettings

MAX_BODY_BYTES = 16 * 2**20
MAX_BODY_BYTES_WITH_IMAGES = 64 * 2**20
"""For a model that takes them. A conversation brings all its photos again in every turn."""
MAX_JSON_DEPTH = 200
"""The parser's own."""
MAX_JSON_VALUES = 2**20
"""Validating a list holds the GIL, for about 0.05 s at this length."""
MAX_JSON_PARTS = 2**18
"""Arrays, objects and keys in a body."""
MAX_PROMPTS = 2048
MAX_SAMPLES = 128
MAX_SEQUENCES = 4096
"""Prompts times samples, in one request."""
MAX_MESSAGES = 10_000
MAX_TOOLS = 512
MAX_STOPS = 256
MAX_STOP_CHARACTERS = 1024
MAX_LOGPROBS = 20
MAX_REPEATED_LOGPROBS = 2_000_000
"""In a line of a file, which no budget bounds."""
MAX_BIASES = 4096
MAX_UNKNOWN_FIELDS = 64
LONG_TEXT_CHARACTERS = 2**20
"""Text that need not fit the model may be this long however short the model is."""
LONG_TEXT_TOKENS = 2**18
"""The same for ids to detokenize."""


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    model_names: tuple[str, ...]
    """Requests may name any of these. Answers and metrics carry the first."""
    api_keys: tuple[str, ...] = ()
    metrics_key: str | None = None
    allowed_origins: tuple[str, ...] = ()
    allowed_hosts: tuple[str, ...] = ()
    loopback_host: str | None = "127.0.0.1"
    """The name that it listens on, unless other machines can reach that."""
    chat: ChatSettings = field(default_factory=ChatSettings)
    lora_modules: Mapping[str, str] = field(default_factory=dict)
    """Adapters' paths, by the names that requests use."""
    lora_folder: Path | None = None
    """Where adapters may be loaded from while serving, with its links resolved."""
    request_memory_bytes: int = 2 * 2**30
    max_pending_requests: int | None = None
    max_connections: int = 4096
    client_timeout: float = 30
    response_store_bytes: int = 256 * 2**20
    root_path: str = ""
    """A prefix, such as "/llm", that a request's path may have."""
    tls: ssl.SSLContext | None = None
    shutdown_timeout: int = 120
    log_requests: bool = True
