"""Every agent against every tool: the matrix, the flow, and the page that shows them."""
