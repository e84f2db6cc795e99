"""What the grammar of calls costs in decoding, and what each turn of an agent's loop computes."""

import argparse
import statistics
import time
from os.path import commonprefix
from typing import Any

from core_engine import LLM, RequestOutput, SamplingParams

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
    parser.add_argument("what", choices=("decoding", "loop"))
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--tool-call-parser", help="demand a call in this format, in place of the model's own")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    with LLM(args.model, max_model_len=4096, kv_cache_memory_bytes=2**29, prompt_lookup_tokens=0) as llm:
        if args.what == "loop":
            loop(llm, 20)
        else:
            decoding(llm, args.rounds, args.batch, args.tool_call_parser)


if __name__ == "__main__":
    main()
