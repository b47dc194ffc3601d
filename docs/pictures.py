"""Runs the examples of the named pages, or of all, and leaves their figures in docs/pictures."""

import contextlib
import re
import shutil
import sys
import tempfile
from pathlib import Path

DOCS = Path(__file__).resolve().parent

for page in map(Path, sys.argv[1:]) if sys.argv[1:] else sorted(DOCS.glob("*.md")):
    code = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
    if "savefig" in code:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            exec(code, {})
            for picture in Path(folder).glob("*.png"):
                shutil.copy(picture, DOCS / "pictures")
