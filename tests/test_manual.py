"""The manual: its tutorial works as shown, and all that it points to exists."""

import os
import re
import subprocess

import pytest
from framework.guest import BIN, BUILD, ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
CODE_BLOCK = re.compile(r"^```(\w*).*?\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def prose(page):
    return CODE_BLOCK.sub("", page.read_text())


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


def links(page):
    return [link for link in re.findall(r"\]\(([^)]+)\)", prose(page)) if "://" not in link]


def exchanges(page):
    """Each command of the `console` blocks, with the output that is shown for it."""
    for kind, text in CODE_BLOCK.findall(page.read_text()):
        for exchange in re.split(r"^\$ ", text, flags=re.MULTILINE)[1:] if kind == "console" else ():
            command, _, output = exchange.partition("\n")
            yield command, output


def test_the_tutorial_works_as_shown(docker, tmp_path):
    # The fixture links to the images that all tests share, and the reader starts with none.
    (docker.home / "images").unlink()
    # The page's first block sets up the first two.
    variables = {"PATH": f"{BIN}:{os.environ['PATH']}", "EXAMPLES": str(BUILD / "unikernels"), "no_proxy": "*"}
    how = {"env": docker.popen["env"] | variables, "cwd": tmp_path}
    steps = list(exchanges(ROOT / "docs/tutorial.md"))
    assert len(steps) >= 20
    for command, shown in steps:
        # redis-cli quotes a value only for a terminal, which the reader has.
        result = docker.guests.launch(["sh", "-c", command.replace("redis-cli", "redis-cli --no-raw")], **how).finish()
        assert (result.status, result.stderr) == (0, ""), command
        pattern = ".+".join(map(re.escape, shown.split("...")))
        assert re.fullmatch(pattern, result.stdout, re.DOTALL), f"{command}\nprinted\n{result.stdout}"


def test_links_and_anchors_exist():
    assert [(page.name, link) for page in PAGES for link in links(page) if not leads_somewhere(page, link)] == []


def test_the_readme_leads_to_every_page():
    readme = ROOT / "README.md"
    assert set(PAGES) - {ROOT / link for link in links(readme)} == {readme}


def test_paths_in_the_manual_exist():
    sources = {path.name for path in ROOT.iterdir() if path.is_dir()} - {"build", "target"}
    folders = "|".join(map(re.escape, sources))
    named = re.compile(rf"(?:^|[` ])((?:{folders})/[\w./*-]*)", re.MULTILINE)
    paths = {(page.name, path.rstrip("./")) for page in PAGES for path in named.findall(page.read_text())}
    assert len(paths) > 30
    assert sorted((page, path) for page, path in paths if not any(ROOT.glob(path))) == []


def test_the_manual_gives_the_cores_size():
    sources = list((ROOT / "tender-mpk/core/src").iterdir())
    kinds = (sources, [path for path in sources if path.suffix == ".s"])
    whole, assembly = (round(sum(path.read_text().count("\n") for path in kind), -2) for kind in kinds)
    assert f"about {whole:,} lines, {assembly} of them assembly" in (ROOT / "docs/security.md").read_text()


def test_pages_that_the_code_names_exist():
    search = subprocess.run(["git", "grep", "-ohE", r"docs/[a-z-]+\.md(#[a-z0-9-]+)?"], cwd=ROOT, capture_output=True)
    if search.returncode == 128:
        pytest.skip("this copy is no checkout of git's")
    named = set(search.stdout.decode().split())
    assert "docs/linux-calls.md" in named
    assert sorted(link for link in named if not leads_somewhere(ROOT / "README.md", link)) == []
