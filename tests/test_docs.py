"""The manual's code runs, and its links lead somewhere."""

import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name
)
def test_the_python_of_each_page_runs(jobs, page):
    job = jobs(dict)
    (job.folder / "train.py").write_text("\n".join(blocks(page, "python")))
    (job.folder / "train.yaml").write_text("".join(blocks(page, "yaml")[:1]))
    outcome = job.attempt(action=lambda _: sorted(runpy.run_path("train.py", run_name="__main__")))
    assert outcome.code == 0, outcome.log


def test_getting_started_works_as_typed(tmp_path):
    page = ROOT / "docs/getting-started.md"
    (tmp_path / "train.py").write_text(blocks(page, "python")[0])
    (tmp_path / "train.yaml").write_text(blocks(page, "yaml")[0])
    env = os.environ | {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "HARDY_PRELOAD": "torch._dynamo",
    }
    commands = [
        shlex.split(line, comments=True) for block in blocks(page, "sh")[1:3] for line in block.splitlines()
    ]
    printed = [subprocess.check_output(command, cwd=tmp_path, env=env, text=True) for command in commands]
    step, accuracy = printed[0].split()
    assert (int(step), float(accuracy) > 0.9, "finished" in printed[2]) == (189, True, True)
    assert (tmp_path / "model.safetensors").exists()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    text = re.sub(r"^```.*?^```$", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", text):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ], link


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in PAGES[0].read_text()] == []


def test_the_architecture_page_names_only_what_exists():
    source = ROOT / "src/hardy"
    text = (ROOT / "docs/architecture.md").read_text().split("\n## Tests")[0]
    paths = re.findall(r"`([\w/]+(?:\.py|/))`", text)
    assert paths and [path for path in paths if not (source / path).exists()] == []
    code = "\n".join(file.read_text() for file in source.rglob("*.py"))
    names = re.findall(r"`([A-Z][a-z]\w+(?:\.\w+)?|_?[a-z]+_\w+)`", text)
    assert names and [n for n in names if not all(re.search(rf"\b{w}\b", code) for w in n.split("."))] == []
