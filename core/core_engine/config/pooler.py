"""How a model that generates nothing turns an input into a vector or into scores."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Mode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
"""Under sentence-transformers' names, in the order in which it joins them."""
ScoreFunction = Literal["identity", "sigmoid", "softmax"]


@dataclass(frozen=True, kw_only=True)
class DenseModule:
    """A linear layer of sentence-transformers, whose weights lie in a folder of their own."""

    folder: str
    inputs: int
    outputs: int
    bias: bool
    tanh: bool


@dataclass(frozen=True, kw_only=True)
class TextFormat:
    """How texts become a model's input."""

    max_length: int | None = None
    """The length that it was made for, if that is stated."""
    prompts: Mapping[str, str] = field(default_factory=dict)
    """By name, what may be put before a text."""
    default_prompt: str | None = None
    pools_prompt: bool = True
    lower_case: bool = False
    chat: Mapping[str, Any] | None = None
    """If texts go through the chat template, its variables."""


@dataclass(frozen=True, kw_only=True)
class Pooler:
    task: Literal["embed", "classify"]
    modes: tuple[Mode, ...]
    """Their vectors are joined."""
    width: int
    """Of the result."""
    text: TextFormat = field(default_factory=TextFormat)
    reads_classifier: bool = False
    logit_tokens: tuple[int, ...] = ()
    """The result is the first one's logit, less any second one's."""
    dense: tuple[DenseModule, ...] = ()
    normalize: bool = False
    dimensions: int | None = None
    """What a vector is cut to, unless a request says otherwise."""
    function: ScoreFunction = "identity"
    labels: tuple[str, ...] = ()
    padding_id: int | None = None
    """A decoder's classifier reads the last token that is not this one."""
    files: tuple[str, ...] = ()
    """Those of sentence-transformers that it comes from."""

    def __str__(self) -> str:
        ending = "normalized" if self.normalize else self.function
        return f"{self.task} ({' + '.join(self.modes)}, {self.width} wide{f', {ending}' * (ending != 'identity')})"
