from xml.etree import ElementTree

import pytest
import torch

import lampwork
from report.subjects import line_of, pythagoras

ROUTES = {
    "lampwork": lampwork.compile,
    "torch": lambda function, options=None, **settings: torch.compile(
        function, backend=lampwork.create_backend(**settings), options=options
    ),
}


def train(fast):
    for _ in range(2):
        x = torch.randn(20, requires_grad=True)
        fast(x).sum().backward()
    torch.testing.assert_close(x.grad, torch.zeros(20))
    assert lampwork.versions(fast)[0].kernels == 2


def words(svg):
    return " ".join(ElementTree.parse(svg).getroot().itertext()).split()


@pytest.mark.parametrize("route", ROUTES)
def test_every_stage_is_written_with_its_lines(route, tmp_path):
    train(ROUTES[route](pythagoras, trace_dir=tmp_path / "new" / "folder"))
    [folder] = (tmp_path / "new" / "folder").iterdir()
    place = f"subjects.py:{line_of(pythagoras, 'torch.cos')}"
    assert place in (folder / "captured.txt").read_text()
    for name in ("forward", "backward"):
        assert {"sin", "cos", "saved", place} <= set(words(folder / f"{name}.svg"))
        for stage in (".txt", "/block_1.lowered.txt", "/block_1.optimised.txt", "/schedule.txt"):
            assert place in (folder / (name + stage)).read_text()
        assembly, llvm, loops = (next((folder / name / "kernels").glob(f"*{end}")) for end in (".s", ".ll", ".txt"))
        assert "ret" in assembly.read_text() and "define void" in llvm.read_text() and "cos(" in loops.read_text()
        assert assembly.stem in words(folder / f"{name}.svg")


@pytest.mark.parametrize("route", ROUTES)
def test_inductors_options_trace_to_the_default_folder(route, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    train(ROUTES[route](pythagoras, options={"trace.enabled": True, "trace.graph_diagram": True}))
    assert {path.name for path in tmp_path.glob("lampwork_trace/*/*.svg")} >= {"forward.svg", "backward.svg"}
    assert "[lampwork]" not in capsys.readouterr().err


@pytest.mark.parametrize("route", ROUTES)
def test_debug_logs_and_traces_only_its_own_callable(route, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    train(ROUTES[route](pythagoras, debug=True))
    log = capsys.readouterr().err
    assert all(text in log for text in ("first call", "Saved for the backward pass", "The backward pass: 1 block"))
    lampwork.compile(pythagoras)(torch.ones(3))
    assert "[lampwork]" not in capsys.readouterr().err
    assert [path.parent.name for path in tmp_path.glob("lampwork_trace/*/backward.svg")] == ["version_1"]


def test_an_older_trace_is_never_overwritten(tmp_path):
    (tmp_path / "version_1").write_text("mine")
    for _ in range(2):
        lampwork.compile(pythagoras, trace_dir=tmp_path)(torch.ones(3))
    assert (tmp_path / "version_1").read_text() == "mine"
    assert sorted(path.parent.name for path in tmp_path.glob("*/forward.svg")) == ["version_2", "version_3"]


def test_a_folder_that_cannot_be_written_costs_only_a_warning(tmp_path):
    (tmp_path / "file").touch()
    fast = lampwork.compile(pythagoras, trace_dir=tmp_path / "file")
    with pytest.warns(lampwork.LampworkWarning, match="can't write its trace"):
        train(fast)


def test_names_stay_text_in_a_diagram(tmp_path):
    name = '<script>"&\x01/</script>'
    model = torch.nn.Sequential()
    model.add_module(name, torch.nn.Linear(2, 2))
    with torch.no_grad():
        lampwork.compile(model, trace_dir=tmp_path)(torch.ones(2, 2))
    root = ElementTree.parse(tmp_path / "version_1" / "forward.svg").getroot()
    assert not [element for element in root.iter() if "script" in element.tag]
    assert '<script>"&' in "".join(root.itertext())
