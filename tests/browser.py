"""Opens a report in a real browser."""

import signal
import subprocess
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from tests.helpers import RLJOB
from tools.programs import program

PATIENCE_MILLISECONDS = 120_000  # This limit only ends a test that hangs.
expect.set_options(timeout=PATIENCE_MILLISECONDS)


@contextmanager
def browser_at(address, **settings):
    """Yields a page. The test fails if a script of the page fails, or if the page asks for any other address."""
    faults = []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=program("chromium")).new_page(**settings)
        page.set_default_timeout(PATIENCE_MILLISECONDS)
        page.on("pageerror", faults.append)
        page.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message.text))
        page.on("request", lambda request: request.url.startswith(address) or faults.append(request.url))
        page.goto(address)
        yield page
    assert faults == []


@contextmanager
def live_report(*arguments, env=None):
    """Yields the address of `rljob report --live`, and checks that the command ends cleanly."""
    command = [RLJOB, "report", "--live", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env) as server:
        try:
            yield server.stdout.readline().strip()
        finally:
            server.send_signal(signal.SIGTERM)
    assert server.returncode == 0


def plotted(page, title):
    """Returns the steps of the first curve in the chart of this title."""
    return page.get_by_label(title, exact=True).locator(".plot").evaluate("plot => plot.data[0].x")
