"""A minimal WebDriver BiDi client for a stock Firefox. Playwright needs its own build, or commands that ESR lacks."""

import json
import re
import subprocess
from contextlib import contextmanager

from websockets.sync.client import connect

TIMEOUT_SECONDS = 120


class FirefoxPage:
    """The methods of a Playwright page that the layout tests use."""

    def __init__(self, connection, on_request):
        self._connection, self._on_request = connection, on_request
        self.viewport_size = None
        self._send_command("session.new", capabilities={})
        self._context = self._send_command("browsingContext.create", type="tab")["context"]
        self._send_command("session.subscribe", events=["network.beforeRequestSent"], contexts=[self._context])

    def _send_command(self, method, **params):
        self._connection.send(json.dumps({"id": 1, "method": method, "params": params}))
        while (message := json.loads(self._connection.recv(TIMEOUT_SECONDS)))["type"] == "event":
            self._on_request(message["params"]["request"]["url"])
        assert message["type"] == "success", message
        return message["result"]

    def goto(self, url):
        self._send_command("browsingContext.navigate", context=self._context, url=url, wait="complete")

    def set_viewport_size(self, viewport):
        self._send_command("browsingContext.setViewport", context=self._context, viewport=viewport)
        self.viewport_size = viewport

    def evaluate(self, function):
        expression = f"JSON.stringify(({function})())"
        target = {"context": self._context}
        reply = self._send_command("script.evaluate", expression=expression, target=target, awaitPromise=False)
        assert reply["type"] == "success", reply
        return json.loads(reply["result"]["value"])


@contextmanager
def open_firefox_page(executable, profile_directory, theme, on_request):
    override = {"dark": 0, "light": 1}[theme]
    (profile_directory / "user.js").write_text(
        f'user_pref("layout.css.prefers-color-scheme.content-override", {override});'
    )
    command = [executable, "--headless", "--no-remote", "--profile", profile_directory, "--remote-debugging-port=0"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        try:
            address = next(match[0] for line in process.stderr if (match := re.search(r"ws://\S+", line)))
            with connect(f"{address}/session", proxy=None, max_size=None, open_timeout=TIMEOUT_SECONDS) as connection:
                yield FirefoxPage(connection, on_request)
        finally:
            process.terminate()
