"""One module for each provider's format. `codec` is the interface that they fulfil, and `registry` lists them."""
