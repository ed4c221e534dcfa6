"""Drives headless Chromium, for the tests of the report page."""

import json
import os
import shutil
import subprocess
import threading

CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
DESKTOP, PHONE = {"width": 1280, "height": 800}, {"width": 390, "height": 700}


class Browser:
    """Speaks the DevTools protocol over a pipe, which needs no driver and no port."""

    def __init__(self, profile):
        flags = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking"]
        flags += ["--no-first-run", "--remote-debugging-pipe", f"--user-data-dir={profile}"]
        self.process = subprocess.Popen(
            ["/bin/sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh", CHROMIUM, *flags],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
        )
        self.unread_bytes, self.messages, self.session = b"", [], {}
        target = self.send("Target.createTarget", url="about:blank")
        self.session = self.send("Target.attachToTarget", **target, flatten=True)
        for domain in ("Page", "Runtime", "Log", "Network"):
            self.send(f"{domain}.enable")
        self.send("Emulation.setFocusEmulationEnabled", enabled=True)
        self.send("Browser.grantPermissions", permissions=["clipboardReadWrite", "clipboardSanitizedWrite"])

    def read_message(self):
        while b"\0" not in self.unread_bytes:
            watchdog = threading.Timer(120, self.process.kill)
            watchdog.start()
            chunk = os.read(self.process.stdout.fileno(), 1 << 20)
            watchdog.cancel()
            assert chunk, "Chromium exited"
            self.unread_bytes += chunk
        message, _, self.unread_bytes = self.unread_bytes.partition(b"\0")
        self.messages.append(json.loads(message))
        return self.messages[-1]

    def send(self, method, **params):
        self.process.stdin.write(
            json.dumps({"id": 1, "method": method, "params": params, **self.session}).encode() + b"\0"
        )
        while "id" not in (reply := self.read_message()):
            pass
        return reply["result"]

    def events(self, method):
        return [message["params"] for message in self.messages if message.get("method") == method]

    def load(self, method, **params):
        loads_before = len(self.events("Page.loadEventFired"))
        self.send(method, **params)
        while len(self.events("Page.loadEventFired")) == loads_before:
            self.read_message()

    def open(self, url, scheme="light", width=DESKTOP["width"], height=DESKTOP["height"]):
        """Always a fresh load, even if only the fragment differs from the current URL."""
        self.send("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}])
        metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.send("Emulation.setDeviceMetricsOverride", **metrics)
        self.load("Page.navigate", url="about:blank")
        self.load("Page.navigate", url=url)
        self.wait_for_paint()

    def reload(self):
        self.load("Page.reload")
        self.wait_for_paint()

    def go_back(self):
        self.evaluate("new Promise(done => { addEventListener('popstate', () => done()); history.back() })")
        self.wait_for_paint()

    def evaluate(self, expression):
        reply = self.send("Runtime.evaluate", expression=expression, returnByValue=True, awaitPromise=True)
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def wait_for_paint(self):
        self.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")

    def _visible(self, selector):
        return (
            f"[...document.querySelectorAll({json.dumps(selector)})]"
            ".filter(e => e.checkVisibility({visibilityProperty: true}))"
        )

    def texts(self, selector):
        """The text of each visible element, with whitespace collapsed."""
        texts = self.evaluate(f"{self._visible(selector)}.map(e => e.innerText ?? e.textContent)")
        return [" ".join(text.split()) for text in texts]

    def is_in_view(self, selector):
        """Whether the first visible match is inside the window, and not covered by anything."""
        return self.evaluate(
            f"""(element => {{
                const box = element.getBoundingClientRect();
                const isOnTop = y => element.contains(document.elementFromPoint(box.left + 4, y));
                return box.right <= innerWidth && isOnTop(box.top + 4) && isOnTop(box.bottom - 4);
            }})({self._visible(selector)}[0])"""
        )

    def click(self, selector):
        """With the mouse, on the first visible match."""
        x, y = self.evaluate(
            f"""(element => {{
                element.scrollIntoView({{block: "center", inline: "center"}});
                const box = element.getClientRects()[0];
                return [box.left + box.width / 2, box.top + box.height / 2];
            }})({self._visible(selector)}[0])"""
        )
        self.wait_for_paint()
        for type in ("mousePressed", "mouseReleased"):
            self.send("Input.dispatchMouseEvent", type=type, x=x, y=y, button="left", clickCount=1)
        self.wait_for_paint()

    def press(self, key, code):
        for type in ("keyDown", "keyUp"):
            self.send("Input.dispatchKeyEvent", type=type, key=key, windowsVirtualKeyCode=code)

    def search(self, text):
        self.evaluate("form.elements.q.focus(); form.elements.q.select()")
        self.send("Input.insertText", text=text)

    def choose(self, dropdown, value):
        self.evaluate(f"form.elements.{dropdown}.value = {json.dumps(value)}")
        self.evaluate("form.dispatchEvent(new Event('input'))")

    def copy(self, what):
        """Presses the first visible "Copy ..." button, and returns the clipboard."""
        self.click(f"[data-copy={what}]")
        return self.evaluate("navigator.clipboard.readText()")

    def close(self):
        self.process.stdin.close()  # which makes Chromium exit
        self.process.wait()
        self.process.stdout.close()
