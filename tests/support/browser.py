"""Headless Chromium, driven through its DevTools protocol on a pipe."""

import base64
import json
import os
import subprocess
from itertools import count
from pathlib import Path

_FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --hide-scrollbars"
    " --disable-component-update --disable-sync --remote-debugging-pipe"
)


class Browser:
    """One tab. An exception in the page's scripts fails the test."""

    def __init__(self, profile):
        flags = [*_FLAGS.split(), f"--user-data-dir={profile}", *["--no-sandbox"] * (os.geteuid() == 0)]
        # Chromium reads commands from descriptor 3 and answers on 4. The time limit ends a test that would hang.
        shell = 'exec timeout 600 chromium "$@" 3<&0 4>&1 >/dev/null 2>&1'
        self._process = subprocess.Popen(["sh", "-c", shell, "sh", *flags], stdin=-1, stdout=-1)
        self._ids, self._unread, self._events, self._session = count(1), b"", [], {}
        target = self._call("Target.createTarget", url="about:blank")
        self._session = self._call("Target.attachToTarget", flatten=True, **target)
        self._call("Page.enable")
        self._call("Runtime.enable")

    def close(self):
        self._process.stdin.close()  # Chromium quits when its pipe closes
        self._process.wait(60)
        self._process.stdout.close()

    def open(self, page, width=1280):
        self._call("Emulation.setDeviceMetricsOverride", width=width, height=900, deviceScaleFactor=1, mobile=False)
        self._events.clear()
        self._call("Page.navigate", url=Path(page).resolve().as_uri())
        while "Page.loadEventFired" not in self._events:
            self._receive()

    def evaluate(self, expression):
        return self._call("Runtime.evaluate", expression=expression, returnByValue=True, awaitPromise=True)[
            "result"
        ].get("value")

    def each(self, selector, expression):
        """The expression's value for each element that matches, which it knows as `e`."""
        return self.evaluate(f"[...document.querySelectorAll({json.dumps(selector)})].map(e => {expression})")

    def texts(self, selector):
        """What a reader sees of each element that matches and is not hidden, on one line."""
        found = self.each(selector, "e.checkVisibility() ? e.innerText : null")
        return [" ".join(text.split()) for text in found if text is not None]

    def move_mouse(self, x, y):
        self._call("Input.dispatchMouseEvent", type="mouseMoved", x=x, y=y)

    def screenshot(self, path):
        size = self._call("Page.getLayoutMetrics")["cssContentSize"]
        image = self._call("Page.captureScreenshot", captureBeyondViewport=True, clip=size | {"scale": 1})
        Path(path).write_bytes(base64.b64decode(image["data"]))

    def _call(self, method, **parameters):
        number = next(self._ids)
        message = {"id": number, "method": method, "params": parameters, **self._session}
        self._process.stdin.write(json.dumps(message).encode() + b"\0")
        self._process.stdin.flush()
        while (answer := self._receive()).get("id") != number:
            pass
        assert "error" not in answer and "exceptionDetails" not in answer["result"], answer
        return answer["result"]

    def _receive(self):
        while b"\0" not in self._unread:
            more = self._process.stdout.read1()
            assert more, "Chromium has quit"
            self._unread += more
        text, _, self._unread = self._unread.partition(b"\0")
        message = json.loads(text)
        assert message.get("method") != "Runtime.exceptionThrown", message
        self._events.append(message.get("method"))
        return message
