"""The tools, resources and prompts that the official conformance suite asks a server to have, on the official SDK."""

import anyio
from mcp.server import Server
from mcp.server.stdio import stdio_server
from mcp_types import (
    CallToolResult,
    CompleteResult,
    GetPromptResult,
    InputRequiredResult,
    ListPromptsResult,
    ListResourcesResult,
    ListResourceTemplatesResult,
    ListToolsResult,
    ReadResourceResult,
)

TEXT = {"type": "text", "text": "some text"}
IMAGE = {"type": "image", "data": "aW1hZ2U=", "mimeType": "image/png"}
RESOURCE = {"type": "resource", "resource": {"uri": "test://one", "mimeType": "text/plain", "text": "inside"}}
RESULTS = {
    "test_simple_text": [TEXT],
    "test_image_content": [IMAGE],
    "test_audio_content": [{"type": "audio", "data": "c291bmQ=", "mimeType": "audio/wav"}],
    "test_embedded_resource": [RESOURCE],
    "test_multiple_content_types": [TEXT, IMAGE, RESOURCE],
    "test_error_handling": [TEXT],
    "test_tool_with_progress": [TEXT],
    "json_schema_2020_12_tool": [TEXT],
}
CHOICE = {"type": "string", "enum": ["option1", "option2", "option3"]}
TITLED = [{"const": f"value{number}", "title": f"Choice {number}"} for number in (1, 2, 3)]
FORMS = {
    "test_elicitation": {"username": {"type": "string"}, "email": {"type": "string"}},
    "test_elicitation_sep1034_defaults": {
        "name": {"type": "string", "default": "John Doe"},
        "age": {"type": "integer", "default": 30},
        "score": {"type": "number", "default": 95.5},
        "status": {"type": "string", "enum": ["active", "inactive", "pending"], "default": "active"},
        "verified": {"type": "boolean", "default": True},
    },
    "test_elicitation_sep1330_enums": {
        "untitledSingle": CHOICE,
        "titledSingle": {"type": "string", "oneOf": TITLED},
        "legacyEnum": {"type": "string", "enum": ["opt1", "opt2", "opt3"], "enumNames": ["One", "Two", "Three"]},
        "untitledMulti": {"type": "array", "items": CHOICE},
        "titledMulti": {"type": "array", "items": {"anyOf": TITLED}},
    },
}
SCHEMAS = {
    "json_schema_2020_12_tool": {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "type": "object",
        "$defs": {"address": {"type": "object", "properties": {"city": {"type": "string"}}}},
        "properties": {"name": {"type": "string"}, "address": {"$ref": "#/$defs/address"}},
        "additionalProperties": False,
    }
}
PROMPTS = {
    "test_simple_prompt": [TEXT],
    "test_prompt_with_arguments": [],
    "test_prompt_with_embedded_resource": [RESOURCE, TEXT],
    "test_prompt_with_image": [IMAGE, TEXT],
}


async def list_tools(context, params):
    tools = [
        {"name": name, "description": f"The {name} tool.", "inputSchema": SCHEMAS.get(name, {"type": "object"})}
        for name in (*RESULTS, *FORMS)
    ]
    return ListToolsResult.model_validate({"tools": tools})


async def call_tool(context, params):
    name = params.name
    if name in FORMS:
        if params.input_responses:
            return CallToolResult.model_validate({"content": [TEXT]})
        form = {"message": "Fill this in.", "requestedSchema": {"type": "object", "properties": FORMS[name]}}
        request = {"method": "elicitation/create", "params": form}
        return InputRequiredResult.model_validate({"inputRequests": {"form": request}})
    if name == "test_tool_with_progress":
        for done in (0, 50, 100):
            await context.session.report_progress(done, 100)
            await anyio.sleep(0.05)  # as the scenario prescribes
    return CallToolResult.model_validate({"content": RESULTS[name], "isError": name == "test_error_handling"})


async def list_resources(context, params):
    uris = ("test://static-text", "test://static-binary", "test://watched-resource")
    return ListResourcesResult.model_validate(
        {"resources": [{"uri": uri, "name": uri, "description": "A resource."} for uri in uris]}
    )


async def list_templates(context, params):
    return ListResourceTemplatesResult.model_validate(
        {"resourceTemplates": [{"uriTemplate": "test://template/{id}/data", "name": "data"}]}
    )


async def read_resource(context, params):
    uri = str(params.uri)
    content = (
        {"mimeType": "image/png", "blob": IMAGE["data"]} if "binary" in uri else {"mimeType": "text/plain", "text": uri}
    )
    return ReadResourceResult.model_validate({"contents": [{"uri": uri, **content}]})


async def list_prompts(context, params):
    return ListPromptsResult.model_validate(
        {"prompts": [{"name": name, "description": "A prompt."} for name in PROMPTS]}
    )


async def get_prompt(context, params):
    blocks = PROMPTS[params.name] or [{"type": "text", "text": str(params.arguments)}]
    return GetPromptResult.model_validate({"messages": [{"role": "user", "content": block} for block in blocks]})


async def complete(context, params):
    return CompleteResult.model_validate({"completion": {"values": ["paris"]}})


async def main():
    server = Server(
        "suite",
        on_list_tools=list_tools,
        on_call_tool=call_tool,
        on_list_resources=list_resources,
        on_list_resource_templates=list_templates,
        on_read_resource=read_resource,
        on_list_prompts=list_prompts,
        on_get_prompt=get_prompt,
        on_completion=complete,
    )
    async with stdio_server() as (incoming, outgoing):
        await server.run(incoming, outgoing, server.create_initialization_options())


anyio.run(main)
