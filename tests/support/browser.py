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
def browser():
    need("chromium")
    with sync_playwright() as playwright:
        try:
            path = shutil.which("chromium")
            browser = playwright.chromium.launch(executable_path=path, args=QUIET)
            browser.new_page().close()
        except Error as error:
            pytest.skip(f"chromium cannot open a page: {error.message.splitlines()[0]}")
        yield browser


@pytest.fixture
def page(browser):
    """It fails the test on a script's error, a breach of the policy or an outside request."""
    page, faults = browser.new_page(timezone_id="Asia/Tokyo"), []
    page.set_default_timeout(30_000)
    page.on("pageerror", faults.append)
    page.on("console", lambda m: "Content Security Policy" in m.text and faults.append(m.text))
    ours = ("http://127.0.0.1:", "file:", "data:", "blob:")
    page.on("request", lambda r: r.url.startswith(ours) or faults.append(r.url))
    yield page
    assert faults == [] and page.evaluate("window.hacked") is None
    page.close()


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
