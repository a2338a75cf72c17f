from pathlib import Path

from omni_rl.config.reference import updated

PAGE = Path(__file__).parents[2] / "docs" / "configuration.md"


def test_the_page_is_current_whatever_else_is_installed(acme_installed):
    page = PAGE.read_text(encoding="utf-8")
    assert page == updated(page), "run: python -m omni_rl.config.reference"
