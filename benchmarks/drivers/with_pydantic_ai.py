"""pydantic-ai over the Anthropic API, with every tool loaded."""

import asyncio

import job
from pydantic_ai import Agent, Tool
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.providers.anthropic import AnthropicProvider


async def main(url, definitions, _):
    tools = [Tool.from_schema(job.work, *definition) for definition in definitions]
    model = AnthropicModel("claude-opus-5", provider=AnthropicProvider(base_url=url, api_key="mock"))
    await Agent(model, instructions="Be brief.", tools=tools, model_settings={"max_tokens": 1024}).run("Go.")
    print(len(job.calls))


asyncio.run(main(*job.arguments()))
