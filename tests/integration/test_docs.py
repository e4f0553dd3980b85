"""Run and check the docs. Pages and code blocks are discovered, so new ones are tested too."""

import importlib.util
import re
import shlex
import shutil
import tomllib
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import briskboost
from benchmarks import chart
from briskboost.cli.main import main
from briskboost.estimators.parameters import describe_unknown_parameters
from tests.support.manual import CODE_BLOCK_PATTERN, PAGES, ROOT, read_code_blocks, read_page

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
CUDA_ARGUMENT = 'device="cuda"'


@pytest.fixture
def example_directory(tmp_path, monkeypatch):
    """Change to a temporary directory with the two CSV files that the documented commands read."""
    monkeypatch.chdir(tmp_path)
    rows = [f"h{i},{'ABC'[i % 3]},{30 + i},{900 * (i % 3) + 20 * i}\n" for i in range(90)]
    for name in ("houses.csv", "new.csv"):
        Path(name).write_text("id,town,area,price\n" + "".join(rows))
    plt.switch_backend("agg")
    yield
    plt.close("all")


def run_page(name, has_gpu):
    """Run the code blocks of the page `name` in order."""
    namespace = {}
    for number, (language, text) in enumerate(read_code_blocks(name), 1):
        if language == "python":
            code = compile(text, f"{name}.md, block {number}", "exec")
            lacks_runtime = "onnxruntime" in text and not importlib.util.find_spec("onnxruntime")
            if (has_gpu or CUDA_ARGUMENT not in text) and not lacks_runtime:
                exec(code, namespace)
        elif language == "sh":
            for line in text.replace("\\\n", " ").splitlines():
                check_command(shlex.split(line, comments=True))
        else:
            assert language == "text", f"Unsupported language {language!r} in {name}.md."


def check_command(argv):
    """Run a `briskboost` command. Other commands take minutes, so only check that they exist."""
    match argv:
        case ["briskboost", "train", *_]:
            assert main([*argv[1:], "--n-estimators", "3"]) == 0
        case ["briskboost", *arguments]:
            assert main(arguments) == 0
        case ["pip", "install", *requirements]:
            extras = re.findall(
                r"\w+",
                "".join(requirement for requirement in requirements if requirement[0] == "."),
            )
            assert set(extras) <= set(PROJECT["optional-dependencies"])
        case ["./run", task]:
            assert f"\n{task})\n" in (ROOT / "run").read_text()
        case ["python", "-m", module, *_]:
            assert importlib.util.find_spec(module)
        case [_, *_]:
            pytest.fail(f"Unsupported command: {shlex.join(argv)}")


@pytest.mark.parametrize("name", PAGES)
def test_examples_run(name, example_directory):
    assert not re.search("```|~~~", CODE_BLOCK_PATTERN.sub("", read_page(name))), (
        f"Unparsed code block in {name}.md."
    )
    run_page(name, has_gpu=False)


@pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="There is no GPU.")
@pytest.mark.parametrize(
    "name", [name for name in PAGES if CUDA_ARGUMENT in str(read_code_blocks(name))]
)
def test_cuda_examples_run(name, example_directory):
    pytest.importorskip("cupy")
    run_page(name, has_gpu=True)


def read_anchors(path):
    headings = re.findall(
        r"^#+ (.*)", CODE_BLOCK_PATTERN.sub("", path.read_text("utf-8")), re.MULTILINE
    )
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("path", [*PAGES.values(), ROOT / "CHANGELOG.md"], ids=lambda p: p.name)
def test_links_resolve_to_files_and_headings(path):
    prose = CODE_BLOCK_PATTERN.sub("", path.read_text("utf-8"))
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = path.parent / file if file else path
        assert target.exists()
        assert not anchor or anchor in read_anchors(target)


def test_readme_and_source_references_match_doc_pages():
    listed = re.findall(r"^\| \[.*?\]\(docs/([\w-]+)\.md\)", read_page("README"), re.MULTILINE)
    assert {"README", *listed} == set(PAGES)
    for path in ROOT.glob("src/**/*.py"):
        assert set(re.findall(r"docs/([\w-]+)\.md", path.read_text("utf-8"))) <= set(PAGES), path


@pytest.mark.parametrize("task", ["Regressor", "Classifier", "Ranker", "Survival"])
def test_parameter_table_matches_estimator_defaults(task):
    section = read_page("parameters").partition("\n## Parameters\n")[2].partition("\n## ")[0]
    defaults = dict(re.findall(r"^\| `(\w+)` \| ?(.*?) ?\|", section, re.MULTILINE))
    documented = {
        name: None if text[:1] in ("", "(") else eval(text.strip("`"))
        for name, text in defaults.items()
    }
    assert getattr(briskboost, f"GradientBoosting{task}")().get_params() == documented


def test_unknown_parameter_error_matches_alias_table():
    table = read_page("moving").partition("## Parameter names")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| (`.*) \|$", table, re.MULTILINE)
    assert len(rows) > 10
    for row in rows:
        briskboost_name, *peer_names = (cell.strip() for cell in row.replace("`", "").split("|"))
        for name in set(peer_names) - {briskboost_name, ""}:
            assert describe_unknown_parameters([name], []).endswith(f"use {briskboost_name}.")


def test_chart_matches_benchmark_table():
    figures = chart.format_description(chart.read_points())
    assert f">{figures}<" in chart.CHART_PATH.read_text("utf-8"), "Run: python -m benchmarks.chart"
