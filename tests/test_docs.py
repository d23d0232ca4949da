"""The manual's code blocks: all of them must parse, and those marked with a comment must run."""

import json
import os
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path
from typing import NamedTuple

import pytest

import shardwright
from shardwright.cli.flags import get_settings_overrides
from shardwright.cli.main import _build_parser
from shardwright.settings.load import load_settings

ROOT = Path(__file__).parent.parent
FIRST_PAGE = "docs/index.md"
PAGES = [
    "README.md",
    "CONTRIBUTING.md",
    *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md")),
]
SETTINGS_PLACEHOLDER = "RUN.toml"  # stands for the reader's own settings file
CODE_BLOCK_PATTERN = re.compile(
    r"^(?P<run_marker><!-- test: run -->\n)?"
    r'```(?P<language>\w*)(?: title="(?P<file_name>[^"]+)")?\n'
    r"(?P<code>.*?)^```$",
    re.MULTILINE | re.DOTALL,
)


class CodeBlock(NamedTuple):
    page: str
    line_number: int
    language: str
    code: str
    file_name: str | None  # the name under which the reader saves the block
    is_executable: bool


def read_code_blocks(page):
    text = (ROOT / page).read_text(encoding="utf-8")
    blocks = [
        CodeBlock(
            page=page,
            line_number=text.count("\n", 0, match.start("code")),
            language=match["language"],
            code=match["code"],
            file_name=match["file_name"],
            is_executable=match["run_marker"] is not None,
        )
        for match in CODE_BLOCK_PATTERN.finditer(text)
    ]
    assert 2 * len(blocks) == text.count("```"), f"{page} has a code fence that does not match"
    return blocks


BLOCKS = [block for page in PAGES for block in read_code_blocks(page)]
EXAMPLE_PAGES = sorted({block.page for block in BLOCKS if block.is_executable} - {FIRST_PAGE})


def parametrize_blocks(language):
    blocks = [block for block in BLOCKS if block.language == language]
    return pytest.mark.parametrize(
        "block", blocks, ids=[f"{block.page}:{block.line_number}" for block in blocks]
    )


def split_commands(script):
    """Return the words of each command in the shell `script`."""
    lines = script.replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True) for line in lines]


def read_settings_source(file_name):
    """Return the settings that `file_name` refers to in a command of the manual."""
    if file_name in (None, SETTINGS_PLACEHOLDER):
        return None
    for block in BLOCKS:
        if block.file_name == file_name:
            return tomllib.loads(block.code)
    return ROOT / file_name


def run_process(arguments, directory):
    # `python` and `shardwright` must be those of the environment that runs the tests.
    search_path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | {"PATH": search_path, "HF_HUB_OFFLINE": "1"}
    result = subprocess.run(
        arguments, cwd=directory, env=environment, capture_output=True, text=True, timeout=300
    )
    assert result.returncode == 0, f"{arguments[-1]}\n{result.stdout}\n{result.stderr}"


def run_page(page, directory):
    """Run the marked blocks of `page`. Its Python blocks run last, as one script."""
    python_sources = []
    for block in BLOCKS:
        if block.page != page or not block.is_executable:
            continue
        if block.file_name:
            (directory / block.file_name).write_text(block.code, encoding="utf-8")
        elif block.language == "python":
            python_sources.append(block.code)
        else:
            run_process(["bash", "-euc", block.code], directory)
    if python_sources:
        script = directory / f"{Path(page).stem}-example.py"
        script.write_text("\n".join(python_sources), encoding="utf-8")
        run_process([sys.executable, str(script)], directory)


@pytest.fixture(scope="module")
def tutorial_directory(tmp_path_factory):
    """The working directory of a reader who has completed the first page."""
    directory = tmp_path_factory.mktemp("tutorial")
    run_page(FIRST_PAGE, directory)
    return directory


def test_the_first_page_trains_resumes_and_exports(tutorial_directory):
    run_directory = tutorial_directory / "runs/first"
    lines = (run_directory / "metrics.jsonl").read_text().splitlines()
    metrics = [json.loads(line) for line in lines]
    assert [record["step"] for record in metrics] == list(range(1, 21))
    assert metrics[-1]["valid_loss"] < metrics[0]["loss"]
    assert load_settings(run_directory / "settings.toml", {}).parallel.tp == 2
    assert (run_directory / "report.html").exists()
    assert (tutorial_directory / "first-model/config.json").exists()


@pytest.mark.parametrize("page", EXAMPLE_PAGES)
def test_marked_examples_run(page, tutorial_directory):
    run_page(page, tutorial_directory)


@parametrize_blocks("sh")
def test_commands_have_valid_arguments_and_settings(block):
    for words in split_commands(block.code):
        for word in words:
            if word.startswith(("benchmarks/", "examples/", "recipes/")):
                assert (ROOT / word).exists()
        # The command may follow a launcher. In a benchmark's arguments, the word names a trainer.
        if "shardwright" not in words or words[0] not in ("shardwright", "srun", "torchrun"):
            continue
        arguments = _build_parser().parse_args(words[words.index("shardwright") + 1 :])
        if "file" in arguments:
            load_settings(read_settings_source(arguments.file), get_settings_overrides(arguments))


@parametrize_blocks("toml")
def test_toml_blocks_are_valid_settings(block):
    load_settings(tomllib.loads(block.code), {})


@parametrize_blocks("python")
def test_python_blocks_compile_and_use_the_public_api(block):
    compile(block.code, block.page, "exec")
    assert set(re.findall(r"\bshardwright\.(\w+)", block.code)) <= set(shardwright.__all__)


def test_every_code_block_declares_a_known_language():
    known_languages = {"sh", "toml", "python", "json", "text"}
    assert [block for block in BLOCKS if block.language not in known_languages] == []


def test_the_api_reference_lists_every_public_name():
    page = (ROOT / "docs/api.md").read_text()
    names = re.findall(r"^::: shardwright\.(\w+)$", page, re.MULTILINE)
    assert sorted(names) == sorted(shardwright.__all__)


def test_every_page_is_in_the_navigation_and_the_readme():
    navigation, readme = (ROOT / "mkdocs.yml").read_text(), (ROOT / "README.md").read_text()
    for path in ROOT.glob("docs/*.md"):
        assert f" {path.name}\n" in navigation
        assert f"(docs/{path.name})" in readme


def test_references_to_pages_exist():
    paths = [ROOT / "README.md", ROOT / "CONTRIBUTING.md"]
    for directory in ("src", "tests", "benchmarks", "examples"):
        paths += (ROOT / directory).rglob("*.py")
    for path in paths:
        for page in re.findall(r"\bdocs/[\w-]+\.md", path.read_text(encoding="utf-8")):
            assert page in PAGES, f"{path} refers to {page}"


def test_the_architecture_page_names_existing_paths_and_classes():
    page = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    package = ROOT / "src/shardwright"
    for path in re.findall(r"`([\w/]+(?:/|\.py))`", page):
        assert (package / path).exists() or (ROOT / path).exists(), path
    source = "".join(path.read_text(encoding="utf-8") for path in package.rglob("*.py"))
    for class_name, member in re.findall(r"`([A-Z][a-z]\w+)(?:\.(\w+))?`", page):
        assert re.search(rf"^class {class_name}\b", source, re.MULTILINE), class_name
        assert member in source
