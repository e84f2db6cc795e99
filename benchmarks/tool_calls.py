"""What the grammar of calls costs in decoding, and what each turn of an agent's loop computes."""

import argparse
import statistics
import time
from collections.abc import Callable
from os.path import commonprefix
from typing import Any
from unittest.mock import patch

from core_engine import LLM, RequestOutput, SamplingParams
from core_engine.engine.output.completion import Completion
from core_engine.engine.structured.grammar import Grammar

CITIES = ["Oslo", "Rome", "Lima", "Cairo", "Perth"]
LETTER = "Send ann@example.com an email that invites her to dinner on Friday, in three sentences."


def tool(name: str, description: str, **properties: Any) -> dict[str, Any]:
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


TEXT = {"type": "string"}
TOOLS = [
    tool("get_weather", "Get the weather in a city.", city=TEXT),
    tool("send_email", "Send an email.", to=TEXT, subject=TEXT, body=TEXT),
]


def decoding(llm: LLM, rounds: int, batch: int, parser: str | None) -> None:
    """A request for one token takes as long to start, so the difference is the time of decoding."""

    def timed(choice: str, max_tokens: int) -> tuple[float, RequestOutput]:
        params = SamplingParams(temperature=0, max_tokens=max_tokens)
        asked = [[{"role": "user", "content": LETTER}]] * batch
        start = time.perf_counter()
        results = llm.chat(asked, params, False, tools=TOOLS, tool_choice=choice, tool_call_parser=parser)
        return time.perf_counter() - start, results[0]

    held = "required" if parser else "auto"
    [output] = timed(held, 200)[1].outputs
    if not (output.message or {}).get("tool_calls"):
        raise SystemExit("the model called no tool; name a format with --tool-call-parser, which demands a call")
    count = min(len(output.token_ids), len(timed("none", len(output.token_ids))[1].outputs[0].token_ids))
    samples = [[(timed(c, count)[0] - timed(c, 1)[0]) / (count - 1) for c in ("none", held)] for _ in range(rounds)]
    free, constrained = (1000 * statistics.median(column) for column in zip(*samples, strict=True))
    print(f"batch {batch}, {count} tokens: {free:.2f} ms a step free, {constrained:.2f} held", end=" ")
    print(f"({constrained / free - 1:+.1%})")


def share(llm: LLM, parser: str | None) -> None:
    """Processor time within one run, which other programs on the machine disturb far less than the clock."""
    spent: list[float] = []

    def counted(function: Callable[..., Any]) -> Callable[..., Any]:
        def run(*arguments: Any) -> Any:
            start = time.thread_time()
            try:
                return function(*arguments)
            finally:
                spent.append(time.thread_time() - start)

        return run

    def run(max_tokens: int) -> tuple[float, int]:
        spent.clear()
        params, start = SamplingParams(temperature=0, max_tokens=max_tokens), time.process_time()
        options: dict[str, Any] = {"tool_choice": "required" if parser else "auto", "tool_call_parser": parser}
        [result] = llm.chat([{"role": "user", "content": LETTER}], params, False, tools=TOOLS, **options)
        assert max_tokens == 1 or (result.outputs[0].message or {}).get("tool_calls"), "the model called no tool"
        return time.process_time() - start, len(result.outputs[0].token_ids)

    with (
        patch.object(Grammar, "mask", counted(Grammar.mask)),
        patch.object(Completion, "append", counted(Completion.append)),
    ):
        [_, (start, _), (whole, count)] = run(1), run(1), run(80)
    step, held = 1000 * (whole - start) / (count - 1), 1000 * sum(spent) / count
    print(
        f"{parser or 'own format'}, {count} tokens: masks and following take {held:.2f} ms of {step:.1f} a token",
        end=" ",
    )
    print(f"({held / step:.1%})", flush=True)


def loop(llm: LLM, turns: int) -> None:
    messages: list[Any] = []
    known: list[int] = []
    computed, new = [], []
    for number in range(turns):
        if not messages or messages[-1]["role"] == "assistant":
            messages.append({"role": "user", "content": f"What is the weather in {CITIES[number % len(CITIES)]}?"})
        [result] = llm.chat(messages, SamplingParams(temperature=0, max_tokens=100), False, tools=TOOLS)
        ids, message = result.prompt_token_ids, result.outputs[0].message or {}
        computed.append(len(ids) - result.num_cached_tokens)
        new.append(len(ids) - len(commonprefix([ids, known])))
        known = ids + result.outputs[0].token_ids
        messages.append(message)
        for call in message.get("tool_calls", ()):
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": f'{{"celsius": {number}}}'})
    calls = sum(message["role"] == "tool" for message in messages)
    excess = max(ours - least for ours, least in zip(computed[1:], new[1:], strict=True))
    print(f"{turns} turns, {calls} calls, {len(ids)} tokens in the last prompt")
    print(f"after the first: {sum(new[1:])} new, {sum(computed[1:])} computed, at most {excess} more in a turn")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("decoding", "share", "loop"))
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--tool-call-parser", help="demand a call in this format, in place of the model's own")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    with LLM(args.model, max_model_len=4096, kv_cache_memory_bytes=2**29) as llm:
        if args.what == "loop":
            loop(llm, 20)
        elif args.what == "share":
            for name in (args.tool_call_parser,) if args.tool_call_parser else (None, "qwen3_xml"):
                share(llm, name)
        else:
            decoding(llm, args.rounds, args.batch, args.tool_call_parser)


if __name__ == "__main__":
    main()
