"""The page, in real Chromium. With LAMPWORK_SCREENSHOTS set to a folder, each test leaves a picture there."""

import os
import runpy
import shutil
from pathlib import Path

import pytest
import torch

import lampwork
from report.subjects import Broken, line_of, pythagoras

FLAGS = "disable-gpu disable-quic no-first-run disable-background-networking disable-component-update disable-sync"


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None and not os.environ.get("LAMPWORK_REQUIRE_BROWSER"):
        pytest.skip("needs chromium on PATH")
    assert chromium is not None
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=[f"--{flag}" for flag in FLAGS.split()])
        yield browser
        browser.close()


@pytest.fixture
def show(browser, tmp_path, request):
    """Opens a report offline. The test fails if the page errs, opens a dialog or asks for anything."""
    page, troubles = browser.new_page(viewport={"width": 1400, "height": 900}, offline=True), []
    page.set_default_timeout(60_000)
    page.on("pageerror", troubles.append)
    page.on("dialog", lambda dialog: (troubles.append(dialog.message), dialog.dismiss()))
    page.on("console", lambda message: message.type == "error" and troubles.append(message.text))
    page.on("request", lambda asked: asked.url.endswith("report.html") or troubles.append(asked.url))

    def show(report, in_notebook=False):
        path = tmp_path / "report.html"
        path.write_text(report._repr_html_(), encoding="utf-8") if in_notebook else report.save(path)
        page.goto(path.as_uri())
        return page.frames[-1]

    yield show
    if folder := os.environ.get("LAMPWORK_SCREENSHOTS"):
        page.screenshot(path=Path(folder, f"{request.node.name}.png"), full_page=True)
    page.close()
    assert not troubles


def texts(page, selector):
    return [" ".join(text.split()) for text in page.locator(selector).all_text_contents()]


def labels(page, selector):
    return sorted(page.locator(selector).evaluate_all("all => all.map(n => n.querySelector('text').firstChild.data)"))


def lit_lines(page):
    return [int(number) for number in texts(page, "#source .lit > :first-child")]


def test_lines_nodes_and_kernels_find_each_other(show):
    page = show(lampwork.explain(pythagoras, torch.randn(1000, requires_grad=True)))
    assert texts(page, "#flows button") == ["Captured", "Forward", "Backward"]
    assert labels(page, "#graph .saved") == ["x"] and page.locator("#graph .kernel").count() == 1

    page.click("#source >> text=cosines = torch")
    assert labels(page, "#graph .node.lit") == ["cos", "pow 2"]
    assert page.locator("#kernels .lit").count() == 2
    page.click("#flows >> text=Backward")
    assert "neg" in labels(page, "#graph .node.lit") and labels(page, "#graph .result") == ["gradient of x"]

    page.click("#flows >> text=Captured")
    page.click("#graph .operator:has-text('sin')")
    assert lit_lines(page) == [line_of(pythagoras, "torch.sin")]
    assert "aten.sin.default" in page.inner_text("#picked")

    page.click("#kernels tr:has-text('fwd')")
    assert lit_lines(page) == [line_of(pythagoras, text) for text in ("torch.sin", "torch.cos", "return")]
    assert labels(page, "#graph .operator.lit") == ["add", "cos", "pow 2", "pow 2", "sin"]
    assert "GB/s" in page.inner_text("#kernels .current") and "GFLOP/s and" in page.inner_text("#limits")
    for language, expected in {"Loop IR": "sin(", "LLVM IR": "define void", "Assembly": "ret"}.items():
        page.click(f"#languages >> text={language}")
        assert expected in page.inner_text("#listing")

    assert "7.81 KiB at the peak" in page.inner_text("#memory-note")
    page.click("#memory svg", position={"x": 1200, "y": 100})
    assert "bwd" in page.inner_text("#kernels .current") and texts(page, "#flows [aria-pressed=true]") == ["Backward"]
    page.fill("#guard-filter", "requires grad")
    assert texts(page, "#guards pre") == ["x is torch.float32[1000] on cpu, strides (1,), requires grad"]


def test_a_graph_break_and_a_recompile(show):
    fast = lampwork.compile(Broken())
    with torch.no_grad():
        for size in (4, 4, 6):
            fast(torch.randn(size, 8))
        page = show(lampwork.explain(fast, torch.randn(6, 8)))
    versions = texts(page, "#versions tbody tr")
    assert len(versions) == 4 and "was (4, 8), is now (6, 8)" in versions[2]
    page.click("#breaks button")
    assert lit_lines(page) == [line_of(Broken.forward, "graph_break")]

    page.click("#versions tbody tr >> nth=0")
    page.click("#source >> text=solve_triangular")
    assert "resumes at" in page.inner_text("#versions .current")
    assert labels(page, "#graph .torch.lit") == ["linalg_solve_triangular"]
    assert "PyTorch aten.linalg_solve_triangular" in " ".join(texts(page, "#partition .piece.lit"))
    assert "no lowering" in page.inner_text("#partition table")
    assert "hidden is torch.float32[4, 16]" in page.text_content("#guards")


def test_a_loop_and_an_integer_product(show):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = torch.nn.Linear(256, 64)

        def forward(self, x):
            total = torch.zeros(8, 64)
            for row in self.linear(x):
                total = torch.tanh(total + row)
            return total

    with torch.no_grad():
        fast = lampwork.compile(Model().eval(), precision="int8", freeze=True)
        page = show(lampwork.explain(fast, torch.randn(60, 8, 256)))
    assert "ran in PyTorch" not in page.inner_text("header")
    page.click("#kernels tr:has-text('loop_'):has-text('58') >> nth=0")
    assert "in a loop of 58 laps" in page.inner_text("#kernel-facts") and "loop 58" in labels(page, "#graph .node.lit")
    assert set(lit_lines(page)) <= {line_of(Model.forward, text) for text in ("for row", "tanh")} and lit_lines(page)
    page.click("#kernels tr:has-text('integer_linear')")
    assert "multiplies in integers" in page.inner_text("#kernel-facts") and "MOP" in page.inner_text("#kernel-facts")
    assert page.locator("#kernels tr:has-text('quantise')").count() == 1


@pytest.fixture(scope="module")
def bert():
    import transformers

    config = transformers.BertConfig(vocab_size=99, hidden_size=24, intermediate_size=48)
    with torch.no_grad():
        return lampwork.explain(transformers.BertModel(config).eval(), torch.randint(99, (1, 16)))


def search(page, text):
    page.fill("#search", text)
    page.press("#search", "Enter")


def test_bert_folds_by_module_and_can_be_searched(show, bert, tmp_path):
    page = show(bert)
    assert (tmp_path / "report.html").stat().st_size < 5e6
    assert {f"+ encoder.layer.{number}" for number in range(12)} < set(labels(page, "#graph .module"))
    assert page.locator("#graph .node").count() < 30

    page.click("#graph .module:has-text('encoder.layer.3')")
    assert page.inner_text("#crumbs code") == "encoder.layer.3" and "gelu" in labels(page, "#graph .operator")
    boxes = page.locator("#graph .node").evaluate_all(
        "all => all.map(n => [...n.children].map(c => c.getBBox().width))"
    )
    assert all(max(texts) < box for box, *texts in boxes)
    page.click("#graph .elsewhere:has-text('to encoder.layer.4')")
    assert page.inner_text("#crumbs code") == "encoder.layer.4"

    page.press("body", "/")
    page.type("#search", "layer.7 gelu")
    page.press("#search", "Enter")
    assert page.inner_text("#crumbs code") == "encoder.layer.7" and labels(page, "#graph .node.lit") == ["gelu"]
    assert "gelu" in page.inner_text("#kernels .current") and "tiled_product" in page.inner_text("#listing")
    page.click("#crumbs button")
    assert labels(page, "#graph .module.lit") == ["+ encoder.layer.7"]


def test_any_module_is_found_by_path_or_class_and_stays_in_the_address(show, bert):
    page = show(bert)
    search(page, "encoder.layer.4.attention.self")
    assert page.inner_text("#crumbs code").startswith("encoder.layer.4")
    assert any("attention" in label for label in labels(page, "#graph .node.lit"))
    assert page.locator("#kernels .lit").count() > 1
    opened = page.inner_text("#crumbs code")
    page.page.reload()
    assert page.inner_text("#crumbs code") == opened

    search(page, "BertAttention")
    assert len(labels(page, "#graph .module.lit")) == 12
    page.fill("#search", "layer")
    assert "more: add a word" in page.inner_text("#found")
    assert "only timed" in page.inner_text("#versions")


def test_guards_are_grouped_by_module_and_say_what_they_mean(show, bert):
    page = show(bert)
    group = page.locator("#guards details", has_text="encoder.layer.*.attention.self.query (Linear)")
    assert "in each of 12" in group.text_content() and "weight is torch.float32[24, 24]" in group.text_content()
    assert "absent" not in page.text_content("#guards") and "layer[" not in page.text_content("#guards")
    for listed in page.locator("#guards pre").all_text_contents():
        assert len(set(listed.splitlines())) == len(listed.splitlines())
    page.fill("#guard-filter", "layer.7.output.LayerNorm.eps")
    assert texts(page, "#guards pre") == ["eps is 1e-12"]


def test_the_keyboard_reaches_everything(show, bert):
    page = show(bert)
    page.press("#graph .module:has-text('encoder.layer.3')", "Enter")
    assert page.inner_text("#crumbs code") == "encoder.layer.3" and page.locator("#graph :focus").count() == 1
    page.press("#graph .operator:has-text('gelu')", " ")
    assert labels(page, "#graph .node.lit") == ["gelu"]
    tabs = texts(page, "#languages button")
    assert len(set(tabs)) == len(tabs)
    for tab, name in (("#languages", "Assembly"), ("#flows", "Captured")):
        page.press(f"{tab} >> text={name}", "Enter")
        assert texts(page, ":focus") == [name]
    page.press("#memory svg", "ArrowRight")
    assert page.inner_text("#kernel-facts b") in page.inner_text("#memory-note")


def test_kernel_names_are_legible_on_a_phone(show, bert):
    page = show(bert)
    page.page.set_viewport_size({"width": 400, "height": 800})
    assert page.locator("#kernels td.name").evaluate_all("all => all.every(n => n.scrollWidth <= n.clientWidth)")
    assert page.locator("#kernels td.name").first.bounding_box()["width"] > 150


def test_what_has_no_kernel_shows_no_other_s_code(show):
    def reshaping(x):
        y = x.sin()
        return y, x.t()

    page = show(lampwork.explain(reshaping, torch.randn(4, 5)))
    assert "sin(" in page.inner_text("#listing")
    page.click("#source >> text=return y")
    assert page.inner_text("#listing") == "No kernel runs this." and not texts(page, "#languages button")


HOSTILE = "</script><script>alert(1)</script><!--<img src=x onerror=alert(2)>\"'`&amp;{{data}}"


@pytest.mark.parametrize("in_notebook", [False, True])
def test_names_and_source_stay_text(show, tmp_path, in_notebook):
    source = tmp_path / "<img src=x onerror=alert(3)>\"'.py"
    source.write_text(f"def forward(self, x, note):\n    return x.sin() if note else self.inner(x)  # {HOSTILE}\n")
    model = type(HOSTILE, (torch.nn.Module,), {"forward": runpy.run_path(source)["forward"]})()
    model.inner = torch.nn.Sequential()
    for number in range(30):
        model.inner.add_module(f'{number}<b>"</b>', torch.nn.Linear(2, 2))
    model.forward = lambda x, note: type(model).forward(model, x, note) + type(model).forward(model, x, "")
    with torch.no_grad():
        page = show(lampwork.explain(model, torch.ones(2, 2), note="<script>alert(4)"), in_notebook)
    page.click("#source .line:has-text('onerror')")
    page.fill("#search", "<")
    assert HOSTILE in page.inner_text("h1") and HOSTILE in page.inner_text("#source")
    assert source.name in page.inner_text("#source") and "<script>alert(4)" in page.text_content("#guards")
    assert '<b>"</b>' in page.text_content("#graph") and "<" in page.inner_text("#found")
    assert page.locator("script").count() == 2 and page.locator("img, #graph b").count() == 0


def test_a_report_of_nothing(show):
    page = show(lampwork.explain(lampwork.compile(lambda x: x, backend="eager"), torch.ones(2)))
    assert "no kernels" in page.inner_text("#kernels")
