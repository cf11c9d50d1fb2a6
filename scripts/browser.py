"""Headless Chromium, driven through its DevTools protocol, so that a page gets real clicks, keys and touches."""

import base64
import json
import os
import select
import subprocess
from pathlib import Path
from typing import Any

# A page that takes longer to answer has frozen.
PATIENCE = 120
KEY_CODES = {"Enter": 13, "Tab": 9, "Escape": 27, "ArrowLeft": 37, "ArrowUp": 38, "ArrowRight": 39, "ArrowDown": 40}
SHIFT = 8

Point = tuple[float, float]


class Browser:
    """One tab. No host name resolves, so a page must need no other file. Its uncaught errors gather in `errors`."""

    def __init__(self, folder: Path) -> None:
        (theirs_in, self.requests), (self.replies, theirs_out) = os.pipe(), os.pipe()
        flags = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking", "--hide-scrollbars"]
        flags += ["--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={folder}", "--remote-debugging-pipe"]
        # Chromium reads descriptor 3, and writes 4.
        command = ["bash", "-c", f'exec "$@" 3<&{theirs_in} 4>&{theirs_out}', "-", "chromium", *flags, "about:blank"]
        self.process = subprocess.Popen(command, pass_fds=(theirs_in, theirs_out), stderr=subprocess.DEVNULL)
        os.close(theirs_in)
        os.close(theirs_out)
        self.errors: list[str] = []
        self.unread, self.sent, self.has_loaded = b"", 0, False
        self.session: dict[str, str] = {}
        tab = self.send("Target.createTarget", url="about:blank")
        self.session = self.send("Target.attachToTarget", flatten=True, **tab)
        self.send("Page.enable")
        self.send("Runtime.enable")
        self.send("Emulation.setFocusEmulationEnabled", enabled=True)

    def close(self) -> None:
        """Chromium ends when its pipe does."""
        os.close(self.requests)
        try:
            self.process.wait(30)
        except subprocess.TimeoutExpired:
            self.process.kill()

    def receive(self) -> Any:
        while b"\0" not in self.unread:
            assert select.select([self.replies], [], [], PATIENCE)[0], "the tab has frozen"
            part = os.read(self.replies, 1 << 20)
            assert part, "Chromium has ended"
            self.unread += part
        text, self.unread = self.unread.split(b"\0", 1)
        message = json.loads(text)
        self.has_loaded |= message.get("method") == "Page.loadEventFired"
        if message.get("method") == "Runtime.exceptionThrown":
            self.errors.append(json.dumps(message["params"]["exceptionDetails"]))
        return message

    def send(self, method: str, **params: Any) -> Any:
        self.sent += 1
        request = {"id": self.sent, "method": method, "params": params, **self.session}
        os.write(self.requests, json.dumps(request).encode() + b"\0")
        while (message := self.receive()).get("id") != self.sent:
            pass
        assert "error" not in message, message
        return message["result"]

    def evaluate(self, code: str) -> Any:
        reply = self.send("Runtime.evaluate", expression=code, returnByValue=True, awaitPromise=True)
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def settle(self) -> None:
        self.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")

    def resize(self, width: int, height: int = 900) -> None:
        self.send("Emulation.setDeviceMetricsOverride", width=width, height=height, deviceScaleFactor=1, mobile=False)
        self.settle()

    def open(self, page: Path, width: int = 1440, height: int = 900) -> None:
        self.resize(width, height)
        self.has_loaded = False
        self.send("Page.navigate", url=page.as_uri())
        while not self.has_loaded:
            self.receive()

    def screenshot(self, path: Path) -> None:
        path.write_bytes(base64.b64decode(self.send("Page.captureScreenshot")["data"]))

    def mouse(self, kind: str, at: Point, **more: Any) -> None:
        self.send("Input.dispatchMouseEvent", type=kind, x=at[0], y=at[1], **more)

    def drag(self, start: Point, end: Point, clicks: int = 1) -> None:
        self.mouse("mouseMoved", start)
        self.mouse("mousePressed", start, button="left", clickCount=clicks)
        self.mouse("mouseMoved", end, button="left", buttons=1)
        self.mouse("mouseReleased", end, button="left", clickCount=clicks)

    def click(self, at: Point, clicks: int = 1) -> None:
        for count in range(1, clicks + 1):
            self.drag(at, at, count)

    def touch(self, *frames: list[Point]) -> None:
        """Puts fingers down, moves them from frame to frame, and lifts them."""
        for number, fingers in enumerate([*frames, []]):
            kind = "touchEnd" if not fingers else "touchMove" if number else "touchStart"
            points = [{"x": x, "y": y, "id": finger} for finger, (x, y) in enumerate(fingers)]
            self.send("Input.dispatchTouchEvent", type=kind, touchPoints=points)
            self.settle()

    def press(self, *keys: str, modifiers: int = 0) -> None:
        for key in keys:
            text = "\r" if key == "Enter" else key if len(key) == 1 else ""
            event = {"key": key, "windowsVirtualKeyCode": KEY_CODES.get(key, 0), "modifiers": modifiers}
            self.send("Input.dispatchKeyEvent", type="keyDown", text=text, **event)
            self.send("Input.dispatchKeyEvent", type="keyUp", **event)
