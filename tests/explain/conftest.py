import pytest


@pytest.fixture
def show(open_page, tmp_path):
    """Saves a `Page`, and opens it in Chromium with the options of a browser context."""

    def show(page, **options):
        page.save(tmp_path / "page.html")
        return open_page(tmp_path / "page.html", **options)

    return show
