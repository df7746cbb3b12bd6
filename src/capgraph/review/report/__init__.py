"""Every agent against every tool. `matrix` is the model, `content` and `calls` the report's data, `page` its file."""
