"""How a program is told that it has asked for a part of vLLM that is not here."""

from typing import TYPE_CHECKING, NoReturn


def lacks(name: str) -> str:
    return (
        f"{name} is not provided: this is core-engine answering as vllm (`core-engine as-vllm`), "
        "and its docs/vllm.md lists what is"
    )


class SaysWhatItLacks:
    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            raise AttributeError(lacks(f"{type(self).__name__}.{name}"))
