"""Runs the examples, and each page's `python` blocks in order, in a new process and an empty folder."""

import multiprocessing
import pkgutil
import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^( *)```python\n(.*?)^\1```", re.M | re.S)
# So that a fault of ours fails the test, instead of hiding behind eager's right answer.
PRELUDE = "import lampwork.building.programs as _building; _building.raise_internal_errors = True"


@pytest.fixture
def run(tmp_path, monkeypatch):
    # Forked from a process that has done the slow imports and nothing else.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "torch._dynamo", "lampwork.api.compiling", "lampwork.pipeline"])
    monkeypatch.chdir(tmp_path)

    def run(name, text):
        (tmp_path / name).write_text(text)
        process = context.Process(target=runpy.run_path, args=(str(tmp_path / name), None, "__main__"))
        process.start()
        process.join()
        assert process.exitcode == 0

    return run


def script_of(page):
    """Each block stays on the lines that it has in the page, so that a traceback points there."""
    text = page.read_text()
    lines = [PRELUDE, *[""] * text.count("\n")]
    for block in BLOCK.finditer(text):
        for number, line in enumerate(block[2].splitlines(), text.count("\n", 0, block.start(2))):
            lines[number] = line.removeprefix(block[1])
    return "\n".join(lines)


@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name)
def test_a_pages_code_runs(page, run):
    run(f"{page.stem}_md.py", script_of(page))


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.S)
    for file, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors_of(target), (file, anchor)


def test_the_pipeline_names_stages_that_exist():
    from lampwork import pipeline

    names = re.findall(r"  (\w+(?:\.\w+)+)$", pipeline.__doc__, re.M)
    assert len(names) > 10 and all(callable(pkgutil.resolve_name(f"lampwork.{name}")) for name in names)


def tiny_finetuning(folder):
    """The example's own configuration, on a model small enough to make here."""
    import tokenizers
    import transformers
    import yaml

    words = {word: number for number, word in enumerate(["?", "the", "a", "of", "is", "to", "in", "and"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder / "model")
    sizes = {"vocab_size": 8, "n_embd": 16, "n_layer": 1, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
    transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).save_pretrained(folder / "model")
    config = yaml.safe_load((ROOT / "examples" / "finetune.yaml").read_text())
    (folder / "tiny.yaml").write_text(yaml.safe_dump(config | {"model": "model", "steps": 4, "length": 8}))
    return ["tiny.yaml", "--compare"]


ARGUMENTS = {"finetune.py": tiny_finetuning}


@pytest.mark.parametrize("example", sorted((ROOT / "examples").glob("*.py")), ids=lambda example: example.name)
def test_an_example_runs(example, run, tmp_path):
    arguments = [str(example), *ARGUMENTS.get(example.name, lambda _: [])(tmp_path)]
    launch = f"import runpy, sys; sys.argv = {arguments!r}; runpy.run_path(sys.argv[0], run_name='__main__')"
    run("launch.py", f"{PRELUDE}\n{launch}\n")
