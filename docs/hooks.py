"""What MkDocs needs to build the manual from files that also read well in the repository."""

import re
from pathlib import Path

import griffe
from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]
_DOCTEST = re.compile(r"^( *)>>> .*(?:\n\1\S.*|\n\1 +\S.*)*", re.MULTILINE)
_SHARED_ARGUMENTS = re.compile(r"^(    )(\w+(?:, \w+)+)(: .*(?:\n        .*)*)", re.MULTILINE)


def on_files(files, config):
    """Adds the README as the home page, and a page for each example."""
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    files.append(File.generated(config, "index.md", content=readme.replace("](docs/", "](")))
    for example in sorted((ROOT / "examples").rglob("*.py")):
        page = f"# {example.name}\n\n````python\n{example.read_text(encoding='utf-8')}````\n"
        files.append(File.generated(config, example.relative_to(ROOT).with_suffix(".md").as_posix(), content=page))
    return files


def on_page_markdown(markdown, **_):
    """Points each link to an example at its page, which is inside the site and so one folder nearer."""
    return re.sub(r"\]\((?:\.\./)?((?:\.\./)*examples/[\w/]+)\.py\)", r"](\1.md)", markdown)


class Docstrings(griffe.Extension):
    """Fences doctests, which Markdown would take for quotations, and gives each name of `a, b: ...` its own row."""

    def on_instance(self, *, obj, **_):
        if obj.docstring:
            fenced = _DOCTEST.sub(r"\1```pycon\n\g<0>\n\1```", obj.docstring.value)
            obj.docstring.value = _SHARED_ARGUMENTS.sub(_one_line_each, fenced)


def _one_line_each(match):
    indent, names, description = match.groups()
    return "\n".join(indent + name + description for name in names.split(", "))
