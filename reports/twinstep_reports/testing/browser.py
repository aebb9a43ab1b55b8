"""Headless Chromium, driven over its debugging pipe. It can resolve no host."""

import json
import select
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
_PATIENCE_SECONDS = 60
_FLAGS = (
    "--headless",
    "--no-sandbox",  # which containers cannot provide
    "--disable-gpu",
    "--disable-background-networking",
    "--host-resolver-rules=MAP * ~NOTFOUND",
    "--remote-debugging-pipe",
    "--window-size=1200,900",
)


class Tab:
    def __init__(self, commands: IO[bytes], replies: IO[bytes]) -> None:
        self._commands = commands
        self._replies = replies
        self._unread = b""
        self._events: list[Any] = []
        self._session: dict[str, str] = {}
        self._calls = 0
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", **target, flatten=True)

    def open(self, page: Path) -> None:
        self.call("Page.enable")
        self.call("Network.enable")
        # The page's own policy would hide a mistake in its escaping.
        self.call("Page.setBypassCSP", enabled=True)
        self._events.clear()
        self.call("Page.navigate", url=page.as_uri())
        while not self._parameters_of("Page.loadEventFired"):
            self._receive()

    def evaluate(self, expression: str) -> Any:
        options = {"awaitPromise": True, "returnByValue": True}
        reply = self.call("Runtime.evaluate", expression=expression, **options)
        if "exceptionDetails" in reply:
            raise RuntimeError(reply["result"])
        return reply["result"]["value"]

    def requested_urls(self) -> list[str]:
        return [each["request"]["url"] for each in self._parameters_of("Network.requestWillBeSent")]

    def call(self, method: str, **parameters: object) -> Any:
        self._calls += 1
        message = {"id": self._calls, "method": method, "params": parameters, **self._session}
        self._commands.write(json.dumps(message).encode() + b"\0")
        while (reply := self._receive()).get("id") != self._calls:
            pass
        if "error" in reply:
            raise RuntimeError(reply["error"])
        return reply["result"]

    def _parameters_of(self, event: str) -> list[Any]:
        return [each["params"] for each in self._events if each.get("method") == event]

    def _receive(self) -> Any:
        while b"\0" not in self._unread:
            ready, _, _ = select.select([self._replies], [], [], _PATIENCE_SECONDS)
            if not ready or not (more := self._replies.read(1 << 20)):
                raise RuntimeError("Chromium does not answer")
            self._unread += more
        message, _, self._unread = self._unread.partition(b"\0")
        self._events.append(json.loads(message))
        return self._events[-1]


@contextmanager
def chromium_tab(profile: Path) -> Iterator[Tab]:
    # Chromium reads commands from descriptor 3, and replies on 4.
    launcher = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >&2', "sh"]
    words = [*launcher, str(CHROMIUM), *_FLAGS, f"--user-data-dir={profile}"]
    with subprocess.Popen(words, 0, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdin and process.stdout
            yield Tab(process.stdin, process.stdout)
        finally:
            process.terminate()
