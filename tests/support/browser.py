"""Headless Chromium that reaches nothing but this machine."""

import contextlib
import shutil
from urllib.parse import urlsplit

FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--no-first-run"]


def chromium():
    return shutil.which("chromium")


@contextlib.contextmanager
def browsing(width=1400, height=1000):
    """Give a fresh browser, in which to open pages."""
    from playwright.sync_api import sync_playwright

    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=chromium(), args=FLAGS) as browser,
    ):
        context = browser.new_context(viewport={"width": width, "height": height}, service_workers="block")
        context.route(_is_outside, lambda route: route.abort())
        context.set_default_timeout(120_000)
        yield context


def _is_outside(url):
    return urlsplit(url.removeprefix("blob:")).hostname != "127.0.0.1"


def visit(browser, url):
    page = browser.new_page()
    page.goto(url)
    return page


def follow(page, name):
    """Click a link in a description, and return the tab that it opens."""
    with page.context.expect_page() as opened:
        page.get_by_role("link", name=name).click()
    page.close()
    return opened.value


def report_frame(page):
    """Return the frame in which MLflow shows an HTML artifact, once the report is in it."""
    frame = page.frame_locator("iframe.mlflow-html-iframe")
    frame.locator("#verdict").wait_for()
    return frame


def coverage_picture(page):
    """Return the picture in a model version's description, once the browser has tried to load it."""
    picture = page.locator("img[src*='coverage.png']")
    picture.evaluate("image => image.decode()")
    return picture
