"""Drives Chromium by the WebDriver protocol."""

import base64
import contextlib
import http.client
import json
import os
import shutil
import subprocess

import pytest
from jobs import TIMEOUT_S, free_port, wait_for

QUIET = "headless disable-gpu disable-quic no-first-run disable-background-networking "
QUIET += "disable-component-update disable-sync disable-dev-shm-usage no-proxy-server"


class Browser:
    def __init__(self, port):
        self.port, self.session = port, ""

    def call(self, path, method="POST", **body):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=TIMEOUT_S)
        with contextlib.closing(connection):
            connection.request(method, f"/session{self.session}{path}", json.dumps(body))
            response = connection.getresponse()
            value = json.load(response)["value"]
        assert response.status == 200, value
        return value

    def evaluate(self, expression):
        return self.call("/execute/sync", script=f"return {expression}", args=[])

    def text(self, selector):
        return self.evaluate(f"document.querySelector({selector!r})?.textContent ?? ''")

    def enter(self, selector, text):
        (element,) = self.call("/element", using="css selector", value=selector).values()
        self.call(f"/element/{element}/value", text=text + "\ue007")

    def resize(self, width, height):
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.call("/goog/cdp/execute", cmd="Emulation.setDeviceMetricsOverride", params=size)

    def screenshot(self, path):
        path.write_bytes(base64.b64decode(self.call("/screenshot", "GET")))


@contextlib.contextmanager
def chromium(folder):
    if not (shutil.which("chromium") and shutil.which("chromedriver")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs chromium and chromedriver")
    flags = [*QUIET.split(), f"user-data-dir={folder / 'profile'}"]
    flags += ["host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    flags += ["no-sandbox"] if os.geteuid() == 0 else []
    options = {"binary": shutil.which("chromium"), "args": [f"--{flag}" for flag in flags]}
    wanted = {"goog:chromeOptions": options, "goog:loggingPrefs": {"browser": "WARNING"}}
    browser = Browser(free_port())

    def open_session():
        with contextlib.suppress(ConnectionRefusedError):
            return browser.call("", capabilities={"alwaysMatch": wanted})["sessionId"]

    with subprocess.Popen(["chromedriver", "--silent", f"--port={browser.port}"]) as driver:
        try:
            browser.driver = driver
            browser.session = f"/{wait_for(open_session, driver)}"
            yield browser
        finally:
            if browser.session:
                browser.call("", "DELETE")
            driver.terminate()
