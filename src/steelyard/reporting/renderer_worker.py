"""The script that `renderer` runs: it reads pickled calls of vl-convert from stdin, and writes replies to stdout."""

import importlib
import os
import pickle
import sys


def serve_requests() -> None:
    """Read the parent's `sys.path`, then reply to each request with (result, error message) until end of file."""
    with os.fdopen(os.dup(sys.stdout.fileno()), "wb") as replies:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Vega logs to standard output
        sys.path[:] = pickle.load(sys.stdin.buffer)
        while sys.stdin.buffer.peek():  # type: ignore[union-attr]
            function_name, source, options = pickle.load(sys.stdin.buffer)
            result = error_message = None
            try:
                result = getattr(importlib.import_module("vl_convert"), function_name)(source, **options)
            except Exception as error:
                error_message = str(error).partition("\n")[0]
            pickle.dump((result, error_message), replies)
            replies.flush()


if __name__ == "__main__":
    serve_requests()
