import runpy
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"


def test_the_page_is_made_from_todays_options(capsys):
    runpy.run_path(str(DOCS / "make_options.py"), run_name="__main__")
    advice = "run: python docs/make_options.py > docs/options.md"
    assert capsys.readouterr().out == (DOCS / "options.md").read_text(), advice
