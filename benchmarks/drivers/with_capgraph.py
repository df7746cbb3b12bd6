"""The library with its defaults: the project's files, the built-in tools, the audit log and the transcript."""

import asyncio

import job

from capgraph import Policy, Session, tool


async def main(url, definitions, deferred):
    tools = [
        tool(job.work, name=name, description=description, schema=schema, defer=deferred and number > 0)
        for number, (name, description, schema) in enumerate(definitions)
    ]
    policy = Policy(allow=[name for name, _, _ in definitions])
    async with Session.from_project(trust=True, tools=tools, policy=policy) as session:
        agent = await session.agent()
        async for _ in agent.run("Go.", model="claude-opus-5", base_url=url, api_key="mock"):
            pass
    print(len(job.calls))


asyncio.run(main(*job.arguments()))
