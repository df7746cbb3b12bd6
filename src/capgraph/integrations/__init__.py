"""A capgraph agent's tools inside another framework's loop, and its calls in a trace. Each needs the extra of its name.

from capgraph.integrations.pydantic_ai import CapgraphToolset
from capgraph.integrations.openai_agents import CapgraphAgent
from capgraph.integrations.langchain import CapgraphMiddleware
from capgraph.integrations.otel import Spans
"""
