import os
import shutil
from contextlib import ExitStack
from functools import cache

import pytest

NO_CHROMIUM_MESSAGE = (
    "These tests need Chromium: run `sudo apt-get install chromium fonts-noto-cjk`, or set CHROMIUM to its path."
)


@pytest.fixture(scope="package")
def browser():
    executable = shutil.which(os.environ.get("CHROMIUM", "chromium")) or shutil.which("chromium-browser")
    if executable is None:
        if os.environ.get("CI"):
            pytest.fail(NO_CHROMIUM_MESSAGE)
        pytest.skip(NO_CHROMIUM_MESSAGE)
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable)


@pytest.fixture(scope="package")
def get_page(browser):
    """Tests share a page for each JavaScript setting, since a new one starts a process."""
    return cache(lambda javascript: browser.new_page(offline=True, java_script_enabled=javascript))


@pytest.fixture
def open_report(get_page, tmp_path):
    """Open a result's report offline. Any other request, console message, error or dialog fails the test."""
    unexpected_events, paths = [], []

    def record_request(request):
        if request.url != paths[-1].as_uri():
            unexpected_events.append(request.url)

    def record_event(event):
        unexpected_events.append(str(event))

    @cache
    def watch_page(javascript):
        page = get_page(javascript)
        page.emulate_media(media="screen")
        listeners = {"request": record_request} | dict.fromkeys(("console", "pageerror", "dialog"), record_event)
        for event_name, listener in listeners.items():
            page.on(event_name, listener)
            stack.callback(page.remove_listener, event_name, listener)
        return page

    def open_page(result, lang="en", width=1000, javascript=True):
        paths.append(tmp_path / f"report{len(paths)}.html")
        result.to_html(paths[-1], lang=lang)
        page, viewport = watch_page(javascript), {"width": width, "height": 800}
        if page.viewport_size != viewport:
            page.set_viewport_size(viewport)
        page.goto(paths[-1].as_uri())
        return page

    with ExitStack() as stack:
        yield open_page
    assert not unexpected_events
