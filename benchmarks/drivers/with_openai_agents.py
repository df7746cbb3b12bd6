"""openai-agents over the Responses API, with every tool loaded."""

import asyncio

import job
from agents import Agent, FunctionTool, OpenAIResponsesModel, Runner
from openai import AsyncOpenAI


async def main(url, definitions, _):
    tools = [FunctionTool(*definition, job.work, strict_json_schema=False) for definition in definitions]
    model = OpenAIResponsesModel("gpt-5.4", AsyncOpenAI(base_url=f"{url}/v1", api_key="mock"))
    await Runner.run(Agent("bench", instructions="Be brief.", model=model, tools=tools), "Go.", max_turns=job.MAX_TURNS)
    print(len(job.calls))


asyncio.run(main(*job.arguments()))
