"""The README and the pages of docs/, for tests that run their examples."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = {path.stem: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
CODE_BLOCK_PATTERN = re.compile(r"^ *```(.*)\n((?:.*\n)*?) *```$", re.MULTILINE)


def read_page(name):
    return PAGES[name].read_text("utf-8")


def read_code_blocks(name):
    """Return the language and the text of each fenced code block of the page `name`."""
    return CODE_BLOCK_PATTERN.findall(read_page(name))


def read_python_examples(name):
    return [text for language, text in read_code_blocks(name) if language == "python"]
