"""Lays the site out as the repository is, so that the same links work in both. MkDocs calls these hooks."""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]
PATTERNS = "README.md", "CHANGELOG.md", "LICENSE", "docs/*.md", "docs/*.png", "docs/*.css"


def on_files(files: Files, config: MkDocsConfig) -> Files:
    site = Files(file for file in files if file.src_dir != config.docs_dir)  # the theme's files
    for path in (path for pattern in PATTERNS for path in ROOT.glob(pattern)):
        site.append(File(str(path.relative_to(ROOT)), str(ROOT), config.site_dir, config.use_directory_urls))
    for path in ROOT.glob("examples/**/*.py"):
        name, source = path.relative_to(ROOT).as_posix(), path.read_text(encoding="utf-8")
        site.append(File.generated(config, f"{name}.md", content=f"# {name}\n\n```python\n{source}```\n"))
    return site


def on_page_markdown(markdown: str, **_: object) -> str:
    """A link to an example leads to its page, since a browser would download the file."""
    return re.sub(r"(\]\([./]*examples/[\w/]+\.py)\)", r"\1.md)", markdown)
