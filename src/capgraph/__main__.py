"""`python -m capgraph`."""

from capgraph.cli.entry import main

__all__ = ["main"]

if __name__ == "__main__":
    main()
