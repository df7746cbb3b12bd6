"""Reporting an exception from the embedding program's code: in full to its log, and in one line to the model."""

import os

from capgraph.core.redaction import Redactor


def report_failure(what: str, error: BaseException) -> str:
    """Log the error with its traceback, and return one line of it with the secrets masked."""
    import logging  # slow to import, and most processes never fail

    logging.getLogger("capgraph").error("%s raised an exception", what, exc_info=error)
    return Redactor(os.environ).text(f"{type(error).__name__}: {error}".removesuffix(": "))
