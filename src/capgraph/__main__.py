"""`python -m capgraph`."""

from capgraph.cli.process import main

__all__ = ["main"]

if __name__ == "__main__":
    main()
