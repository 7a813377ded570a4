"""Shows a page inside a notebook."""

import html


def inline_frame(title: str, page: str) -> str:
    """The page in a frame of its own, whose scripts and styles cannot reach the notebook."""
    return (
        f'<iframe title="{title}" sandbox="allow-scripts allow-downloads" '
        f'style="width: 100%; height: 50rem; border: 0" srcdoc="{html.escape(page)}"></iframe>'
    )
