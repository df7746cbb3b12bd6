"""Rules: `parse` reads one, `index` looks a list of them up, and each other module is one kind of `Matcher`."""
