"""A real browser in Tokyo, and `agentdb ui` for it to look at."""

import shutil
import subprocess
from contextlib import contextmanager

import pytest
from playwright.sync_api import Error, expect, sync_playwright

from support import COMMAND
from support.programs import need

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def window():
    """Tests get tabs of one window, which costs more than they do. The viewer stores nothing."""
    need("chromium")
    with sync_playwright() as playwright:
        try:
            path = shutil.which("chromium")
            browser = playwright.chromium.launch(executable_path=path, args=QUIET)
            window = browser.new_context(timezone_id="Asia/Tokyo")
            window.new_page()  # it keeps the window open
        except Error as error:
            pytest.skip(f"chromium cannot open a page: {error.message.splitlines()[0]}")
        yield window


@pytest.fixture
def page(window):
    """It fails the test on a script's error, a breach of the policy or an outside request."""
    page, faults = window.new_page(), []
    page.set_default_timeout(30_000)
    page.on("pageerror", faults.append)
    page.on("console", lambda m: "Content Security Policy" in m.text and faults.append(m.text))
    ours = ("http://127.0.0.1:", "file:", "data:", "blob:")
    page.on("request", lambda r: r.url.startswith(ours) or faults.append(r.url))
    yield page
    with page:
        assert faults == [] and page.evaluate("window.hacked") is None


@contextmanager
def viewer(*arguments):
    """Yields its address."""
    command = [COMMAND, "ui", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().strip()
        finally:
            process.terminate()


def visit(page, url, fragment=""):
    """Load it afresh. Returns the screen, once it has its data."""
    page.goto("about:blank")
    page.goto(f"{url}#{fragment}")
    expect(page.locator("main")).to_have_attribute("aria-busy", "false")
    return page.locator("main")


def cells(page, title):
    return [text.strip() for text in page.locator(f'td[data-title="{title}"]').all_inner_texts()]


def tile(page, label):
    return page.locator(".tile", has_text=label).locator("strong").first
