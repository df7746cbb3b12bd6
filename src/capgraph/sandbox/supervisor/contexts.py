"""Two of `contextlib`'s helpers. Importing that module would be a quarter of the supervisor's start."""

TYPE_CHECKING = False

if TYPE_CHECKING:
    from contextlib import closing, suppress
else:

    class suppress:
        def __init__(self, *kinds):
            self._kinds = kinds

        def __enter__(self):
            pass

        def __exit__(self, kind, error, traceback):
            return isinstance(error, self._kinds)

    class closing:
        def __init__(self, thing):
            self._thing = thing

        def __enter__(self):
            return self._thing

        def __exit__(self, kind, error, traceback):
            self._thing.close()


__all__ = ["closing", "suppress"]
