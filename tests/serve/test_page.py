"""The page, in a real browser. Its screenshots are left in the test's temporary folder."""

import pytest
from browser import chromium
from jobs import wait_for
from servers import THREE_RANKS, kill, serving

KEY = "a-key-for-tests"
MARKUP = "<i>Hello</i>"


@pytest.mark.programs
def test_the_page_chats_and_shows_a_failure(model, tmp_path):
    options = [*THREE_RANKS, "--timeout=120", "--", "--max-tokens=6"]
    with chromium(tmp_path) as page, serving(tmp_path, model, *options, key=KEY) as server:

        def until(selector, text):
            server.until(lambda: text in page.text(selector))

        def look(name):
            for width, height in ((390, 1300), (1200, 760)):
                page.resize(width, height)
                assert page.evaluate("document.documentElement.scrollWidth") <= width
                page.screenshot(tmp_path / f"{name}-{width}.png")

        page.call("/url", url=server.url)
        until("#state", "locked")
        page.enter("#key", KEY)
        until("#macs", "% of the model")
        assert page.text("#model") == str(model) and "rank 2, serving" in page.text("#picture")
        assert page.evaluate("document.querySelectorAll('#picture line').length") == 3

        messages = [{"role": "user", "content": MARKUP}]
        answer = server.client.chat.completions.create(model="any", messages=messages)
        page.enter("#prompt", MARKUP)
        until("#talk", MARKUP + answer.choices[0].message.content)
        assert page.evaluate("document.querySelectorAll('#talk i, #model b').length") == 0
        look("healthy")

        kill(server.pids()[1])
        until("#failures", "rank 1 was killed by SIGKILL")
        assert "Next: " in page.text("#failures")
        look("failed")
        server.process.terminate()
        wait_for(lambda: page.text("#state") == "unreachable", page.driver)
        complaints = page.call("/se/log", type="browser")
        assert [it for it in complaints if f"{server.url}/health" not in it["message"]] == []
