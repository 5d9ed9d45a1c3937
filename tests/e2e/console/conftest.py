import pytest


@pytest.fixture
def sign_in(browser):
    """Opens the console, and checks afterwards that no page broke or reached elsewhere."""
    faults = []

    def open_console(box, **settings):
        page = browser.new_page(**settings)
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
        page.on("request", lambda r: r.url.startswith(box.console) or faults.append(r.url))
        page.on("dialog", lambda dialog: dialog.accept())
        page.goto(box.cli("console", "--no-open").strip())
        return page

    yield open_console
    assert faults == []
