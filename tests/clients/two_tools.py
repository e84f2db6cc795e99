"""`python two_tools.py CLIENT MODEL` gives one task to an agent, unstreamed and then streamed, and prints each outcome.

The clients find the server through their own environment variables.
"""

import asyncio
import json
import sys

TASK = "What is the temperature in Paris, and what is the population of Tokyo?"
calls = []


def get_temperature(city: str) -> str:
    """Get the current temperature in a city."""
    calls.append(["get_temperature", city])
    return "17 degrees"


def get_population(city: str) -> str:
    """Get the population of a city."""
    calls.append(["get_population", city])
    return "41 million"


TOOLS = [get_temperature, get_population]


async def openai_agents(model, stream):
    from agents import Agent, Runner, function_tool

    agent = Agent(name="Assistant", model=model, tools=[function_tool(tool) for tool in TOOLS])
    if not stream:
        return (await Runner.run(agent, TASK)).final_output
    result = Runner.run_streamed(agent, TASK)
    async for _ in result.stream_events():
        pass
    return result.final_output


async def pydantic_ai(model, stream):
    from pydantic_ai import Agent

    agent = Agent(model, tools=TOOLS)
    if not stream:
        return (await agent.run(TASK)).output
    async with agent.run_stream(TASK) as result:
        return await result.get_output()


async def anthropic(model, stream):
    from anthropic import Anthropic, beta_tool

    messages, tools = [{"role": "user", "content": TASK}], [beta_tool(tool) for tool in TOOLS]
    runner = Anthropic().beta.messages.tool_runner(
        model=model, max_tokens=1024, messages=messages, tools=tools, stream=stream
    )
    return runner.until_done().content[0].text


async def langchain(model, stream):
    from langchain.agents import create_agent

    agent, task = create_agent(model, TOOLS), {"messages": [("user", TASK)]}
    if not stream:
        return agent.invoke(task)["messages"][-1].text
    states = [state for mode, state in agent.stream(task, stream_mode=["messages", "values"]) if mode == "values"]
    return states[-1]["messages"][-1].text


async def main(client, model):
    for stream in (False, True):
        answer = await globals()[client](model, stream)
        print(json.dumps({"calls": sorted(calls), "answer": answer}))
        calls.clear()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
