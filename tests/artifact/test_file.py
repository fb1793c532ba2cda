"""The file itself: old ones load, bad ones get a clear error, and its machine code is only used where it can be."""

import copy
import dataclasses
import json
import os
import random
import shutil
from pathlib import Path

import pytest
import torch

import lampwork
from artifact.everything import RANGES, Everything, arguments
from artifact.saving import assert_agrees, rewritten, run_python, saved
from lampwork.artifact import container, graphs, replacing
from lampwork.backends.cpu import saving as code
from lampwork.codegen.cpu.target import TARGET_NAMES, host_target, runnable_targets
from lampwork.ir.scalar_ops import SCALAR_OPS
from lampwork.system import system
from lampwork.tools.cli import main

HERE = Path(__file__).parent
# A longer run: LAMPWORK_FUZZ_FILES=20000 pytest tests/artifact/test_file.py -k fuzz
TRIALS = int(os.environ.get("LAMPWORK_FUZZ_FILES", "300"))


def small(x):
    return (x[:, 1:] * 2).softmax(-1)[1:], x.shape[0]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    weight = torch.randn(5)
    return saved(tmp_path_factory.mktemp("file"), lambda x: small(x + weight), (X,), dynamic={"x": {0: (3, 9)}})


@pytest.fixture
def path(original, tmp_path):
    return Path(shutil.copy(original, tmp_path))


X = torch.arange(20.0).view(4, 5)


def assert_runs_everything(loaded):
    model = Everything()
    for length in (5, 2, 16):
        with torch.no_grad():
            expected = model(*arguments(length))
        torch.testing.assert_close(dict(loaded(*arguments(length))), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("rebuild", [False, True])
def test_a_file_of_version_1_still_loads(rebuild):
    assert_runs_everything(lampwork.load(HERE / "version-1.lamp", rebuild=rebuild))


def test_the_same_model_saves_today(tmp_path):
    loaded = lampwork.load(saved(tmp_path, Everything(), arguments(5), dynamic=RANGES))
    assert loaded.info.runs_here == host_target().name
    assert_runs_everything(loaded)


def test_no_operation_or_field_that_a_file_may_hold_is_gone():
    """If this fails, saved files no longer load. Add to `operations.json` when the IR grows, and never take away."""
    promised = json.loads((HERE / "operations.json").read_text())
    assert set(promised["scalar"]) <= SCALAR_OPS.keys()
    for name, fields in promised["tensor"].items():
        present = {field.name: field.default for field in dataclasses.fields(graphs.OPERATIONS[name])}
        assert fields.keys() <= present.keys()
        assert all(default is None or repr(present[field]) == default for field, default in fields.items())
        assert all(field in fields or default is not dataclasses.MISSING for field, default in present.items())
    for operation in graphs.OPERATIONS.values():
        assert graphs.field_types(operation).keys() == {field.name for field in dataclasses.fields(operation)}


def test_each_target_is_used_only_where_it_runs(tmp_path, monkeypatch):
    weight = torch.randn(5, 32)

    def function(x):
        return (x @ weight).sin()

    path, here = saved(tmp_path, function, (X,), targets=TARGET_NAMES), runnable_targets()
    assert lampwork.load(path).info.targets == TARGET_NAMES
    for count in range(1, len(here) + 1):
        monkeypatch.setattr(code, "runnable_targets", lambda count=count: here[:count])
        loaded = lampwork.load(path)
        assert loaded.info.runs_here == here[count - 1]
        torch.testing.assert_close(loaded(X / 20), function(X / 20))
    for targets in ([name for name in TARGET_NAMES if name not in here], []):
        loaded = lampwork.load(saved(tmp_path, function, (X,), targets=targets))
        assert loaded.info.runs_here is None
        assert_agrees(loaded, function, X / 20)


def spoil_code(sections):
    sections.update({name: b"\xcc" * len(part) for name, part in sections.items() if name.startswith("code/")})


def test_machine_code_is_ignored_if_it_is_another_compilers_or_not_trusted(path):
    def from_another_release(sections):
        spoil_code(sections)
        sections["program"]["code"][0]["compiler"] = "0" * 40

    expected = lampwork.load(path)(X)
    torch.testing.assert_close(lampwork.load(rewritten(path, from_another_release))(X), expected)
    torch.testing.assert_close(lampwork.load(rewritten(path, spoil_code), rebuild=True)(X), expected)


def test_a_graph_that_would_leave_its_tensors_is_refused(path):
    def shift_views(sections):
        for graph in (part for name, part in sections.items() if name.startswith("graph/")):
            graph["formulas"] = [["+", f, 1000] if "axis" in str(f) else f for f in graph["formulas"]]

    def shrink_inputs(sections):
        for version in sections["program"]["versions"]:
            version["values"][0]["strides"] = [1, 1]

    for change, message in ((shift_views, "out of bounds"), (shrink_inputs, "does not fit")):
        with pytest.raises(lampwork.ArtifactError, match=message):
            lampwork.load(rewritten(path, change), rebuild=True)(X)


def test_a_damaged_file_says_what_is_wrong(path):
    good = path.read_bytes()
    for content, message in [
        (b"", "truncated"),
        (b"PK\x03\x04" + good, "not a file that lampwork.save wrote"),
        (good[:200], "truncated"),
        (good[:-1], "truncated"),
        (good + b"\0", "should have"),
        ((1 << 60).to_bytes(8, "little") + good[8:], "limit"),
        (good.replace(b'"version":"1"', b'"version":"2"'), "format version 2.*newer Lampwork"),
        (good.replace(b'"F32"', b'"I32"'), "checksum"),
        (good[:4096] + bytes(4) + good[4100:], "checksum"),
    ]:
        path.write_bytes(content)
        with pytest.raises(lampwork.ArtifactError, match=message):
            lampwork.load(path)
    with pytest.raises(lampwork.ArtifactError, match="regular file"):
        lampwork.load(path.parent)
    with pytest.raises(FileNotFoundError):
        lampwork.load(path.parent / "absent.lamp")


def test_sections_have_a_limit(path, monkeypatch):
    monkeypatch.setattr(container, "MOST_SECTION_BYTES", 1000)
    with pytest.raises(lampwork.ArtifactError, match="too large"):
        lampwork.load(path)


def test_writing_is_atomic(path, monkeypatch):
    before, loaded = path.read_bytes(), lampwork.load(path)
    expected, compiled = loaded(X), lampwork.precompile(lambda x: -x, (X,))

    def disk_is_full(descriptor):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, "fsync", disk_is_full)
        lampwork.save(compiled, path)
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]
    lampwork.save(compiled, path)
    torch.testing.assert_close((loaded(X), lampwork.load(path)(X)), (expected, -X))


@pytest.mark.parametrize("is_nameless", [True, False])
def test_a_killed_writer_leaves_nothing_for_good_and_a_live_one_is_left_alone(path, is_nameless, monkeypatch):
    source = """
        import os, sys
        from lampwork.artifact import replacing
        if sys.argv[2] == "False":
            replacing.system.nameless_file = lambda folder: None
        with replacing.replacing(sys.argv[1]) as file:
            file.write(b"half")
            os._exit(0)
    """
    before = path.read_bytes()
    run_python(source, path, is_nameless)
    assert path.read_bytes() == before and (is_nameless or len([*path.parent.iterdir()]) == 2)
    for partial in path.parent.glob(".*.partial"):
        os.utime(partial, (0, 0))  # Windows leaves a new one alone
    if not is_nameless:
        monkeypatch.setattr(system, "nameless_file", lambda folder: None)
    with replacing.replacing(path) as outer, replacing.replacing(path.with_name("other")) as inner:
        outer.write(b"outer"), inner.write(b"inner")
    assert sorted(file.read_bytes() for file in path.parent.iterdir()) == [b"inner", b"outer"]


def test_fuzzed_bytes_are_always_noticed(path):
    good, chance = path.read_bytes(), random.Random(0)
    for _ in range(TRIALS):
        bad, at = bytearray(good), chance.randrange(chance.choice([100, 1000, len(good)]))
        kind = chance.randrange(4)
        if kind == 0:
            bad[at] ^= 1 << chance.randrange(8)
        elif kind == 1:
            del bad[at : chance.choice([at + 1, len(bad)])]
        else:
            bad[at : at + 8 * (kind == 2)] = chance.randbytes(8)
        path.write_bytes(bad)
        with pytest.raises(lampwork.ArtifactError):
            lampwork.load(path)


ODD_VALUES = [None, True, -1, 0, 1, 2, 7, 1 << 31, 1 << 70, 0.5, "", "s0", "value", [], [[]], {}, ["*", "s0", "s0"]]


def places_in(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places_in(value[key])


def mutate(sections, chance):
    name = chance.choice([name for name in sections if not name.startswith("code/")] + ["program"])
    places = list(places_in(sections[name]))
    (owner, key), (other, other_key) = chance.choice(places), chance.choice(places)
    kind = chance.randrange(4)
    if kind == 0:
        del owner[key]
    elif kind == 1 and type(owner[key]) is int:
        owner[key] += chance.choice([-1, 1])
    else:
        owner[key] = copy.deepcopy(other[other_key] if kind == 2 else chance.choice(ODD_VALUES))


def test_fuzzed_contents_run_or_get_our_own_error(path):
    """The checksums are valid, so this is the reader, the verifier and the proof of bounds alone."""
    outcomes = set()
    for seed in range(TRIALS):
        mutant = rewritten(path, lambda sections, seed=seed: mutate(sections, random.Random(seed)))
        try:
            loaded = lampwork.load(mutant, rebuild=True)
            str(loaded.info)
            loaded(X.numpy()), loaded(X[:3])
            outcomes.add("ran")
        except (lampwork.ArtifactError, lampwork.MissError) as error:
            outcomes.add(type(error))
        except Exception as error:
            pytest.fail(f"seed {seed} gave {error!r}")
    assert outcomes == {"ran", lampwork.ArtifactError, lampwork.MissError}


def test_build_and_info(tmp_path, capsys):
    source = "import torch\ndef build():\n    return torch.nn.Linear(4, 2), {'input': torch.randn(3, 4)}\n"
    (tmp_path / "model.py").write_text(source)
    path = str(tmp_path / "model.lamp")
    assert main(["build", f"{tmp_path}/model.py:build", "-o", path, "--dynamic", "input:0=2..50"]) == 0
    built = capsys.readouterr().out
    assert "(input=float32[s0, 4]) where 2 <= s0 <= 50" in built
    assert lampwork.load(path)(torch.randn(50, 4)).shape == (
        50,
        2,
    )
    assert main(["info", path]) == 0 and capsys.readouterr().out == built
    assert main(["info", path, "--json"]) == 0 and json.loads(capsys.readouterr().out)["weight_bytes"] == 40
    for command in (["info", path + "x"], ["build", f"{tmp_path}/model.py:build", "-o", f"{tmp_path}/no/model.lamp"]):
        assert main(command) == 2 and capsys.readouterr().err.startswith("lampwork: error:")
    for command in ("build", "explain"):
        assert main([command, f"{tmp_path}/model.py:build", "-o", f"{tmp_path}/model.py"]) == 2
        assert "exists and is not" in capsys.readouterr().err and (tmp_path / "model.py").read_text() == source
    assert main(["build", f"{tmp_path}/model.py:build", "-o", path]) == 0 and "s0" not in capsys.readouterr().out
