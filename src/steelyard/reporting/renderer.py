"""Run vl-convert in a subprocess, which starts on first use and serves every later chart.

Its JavaScript engine aborts the process if it cannot reserve address space, and deadlocks after a fork.
"""

import atexit
import os
import pickle
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from steelyard.errors import RenderError
from steelyard.forking import hold_during_fork
from steelyard.i18n import _

_WORKER_PATH = Path(__file__).with_name("renderer_worker.py")


class _Renderer:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._process: Any = None

    def call(self, function_name: str, source: Any, **options: Any) -> Any:
        """Return `vl_convert.<function_name>(source, **options)`, or raise RenderError if the renderer fails."""
        with self.lock:
            try:
                result, error_message = self._send_request((function_name, source, options))
            except (OSError, EOFError, pickle.UnpicklingError) as error:
                self.stop()
                raise RenderError(
                    _(
                        "Cannot render the charts: the renderer's process failed ({reason}). It needs a large "
                        "address space, so remove any limit set with ulimit -v. Or save the result, and render "
                        "it on another machine.",
                        reason=getattr(error, "strerror", None) or _("it exited without a reply"),
                    )
                ) from None
            except BaseException:  # after an interrupt, the pending reply would answer the next request
                self.stop()
                raise
        if error_message is not None:
            raise RenderError(_("Cannot render the charts: {reason}", reason=error_message))
        return result

    def _send_request(self, request: tuple[str, Any, dict[str, Any]]) -> Any:
        if self._process is None or self._process.poll() is not None:
            self.stop()
            self._process = subprocess.Popen(
                [sys.executable, "-P", _WORKER_PATH],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
            )
            pickle.dump(sys.path, self._process.stdin)
        pickle.dump(request, self._process.stdin)
        self._process.stdin.flush()
        return pickle.load(self._process.stdout)

    def stop(self) -> None:
        """Kill the subprocess. In a forked child this only closes the pipes: `Popen` signals only its own child."""
        process, self._process = self._process, None
        if process is not None:
            with suppress(OSError), process:
                process.kill()


renderer = _Renderer()
atexit.register(renderer.stop)
hold_during_fork(renderer.lock)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=renderer.stop)
