"""Other products' configuration files, put into capgraph's terms.

Each module reads one product's file into a `Translation`: its servers with our keys and our variables, its
restrictions as rules, and a list of the restrictions that no rule can express. What such a file allows is never carried
over. `--mcp-config` and `capgraph install` both read files this way.
"""
