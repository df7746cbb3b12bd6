"""Which tools may the model see? One pure function, `assemble.assemble`, answers for every kind of launch."""
