"""MkDocs hooks that make pages of docstrings, headers, and the files that the manual links to."""

import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[2]
HEADERS = sorted((ROOT / "include/moekit").glob("*.h"))
MODULES = "moekit", "moekit.nn", "moekit.compat"
OUTSIDE_LINK = re.compile(r"]\(\.\./([^)#]+)")
PREPROCESSING = re.compile(
    r"^#(ifndef MOEKIT_\w+_H|define MOEKIT_\w+_H|include .*)\n|#endif\n\Z", re.M
)


def prose(comment: str) -> str:
    """Indented lines are diagrams and formulas, and stay as they are."""
    lines = (re.sub(r"^ \* ?", "", line) for line in comment.strip().splitlines())
    return "\n".join(
        line if line.startswith("    ") else re.sub(r"[*\[\]]", r"\\\g<0>", line) for line in lines
    )


def header_page(path: Path) -> str:
    parts = [f"# {path.name}"]
    for block in re.split(r"\n\n+(?=\S)", PREPROCESSING.sub("", path.read_text()).strip()):
        comment, code = re.fullmatch(r"(?:/\*(.*?)\*/)?(.*)", block, re.S).groups("")
        code = code.strip()
        if name := re.search(r"^} (moekit_\w+);|\b(moekit_\w+)\(", code, re.M):
            parts.append(f"## `{name[1] or name[2]}`")
        parts += [prose(comment)] + [f"```c\n{code}\n```"] * bool(code)
    return "\n\n".join(parts)


def module_page(module: str) -> str:
    return f"::: {module}\n    options: {{heading_level: 1, show_submodules: {'compat' in module}}}"


def on_config(config: Any) -> None:
    config.nav += [
        {"Python reference": [{module: f"reference/{module}.md"} for module in MODULES]},
        {"C reference": [f"source/{path.relative_to(ROOT)}.md" for path in HEADERS]},
    ]


def on_files(files: Files, config: Any) -> None:
    pages = {f"reference/{module}.md": module_page(module) for module in MODULES}
    for page in files.documentation_pages():
        for name in OUTSIDE_LINK.findall(page.content_string):
            text = (ROOT / name).read_text()
            pages[f"source/{name}.md"] = f"# {name}\n\n````{Path(name).suffix[1:]}\n{text}````"
    pages |= {f"source/{path.relative_to(ROOT)}.md": header_page(path) for path in HEADERS}
    for name, content in pages.items():
        files.append(File.generated(config, name, content=content))


def on_page_markdown(markdown: str, **_: Any) -> str:
    return OUTSIDE_LINK.sub(r"](source/\1.md", markdown)
