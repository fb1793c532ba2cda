import dataclasses
import enum
from typing import Literal

import omegaconf
import pytest
import torch
from torch import nn

import lampwork
from lampwork.transforms import (
    BaseModelTransform,
    CompileTransform,
    CompileTransformConfig,
    apply_model_transforms,
    build_model_transforms,
    register_model_transform,
)


class Side(enum.Enum):
    left = 0
    right = 1


@dataclasses.dataclass
class Window:
    width: int = 1


@dataclasses.dataclass
class NoteConfig:
    text: str
    weight: float = 1.0
    counts: tuple[int, ...] = ()
    side: Side = Side.left
    mode: Literal["fast", "exact"] = "fast"
    window: Window | None = None


@register_model_transform("note", NoteConfig)
class Note(BaseModelTransform):
    def apply(self, model, **kwargs):
        model.notes = [*getattr(model, "notes", []), (self.cfg.text, kwargs)]
        return model


def model():
    return nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 2))


def trained_record(fast):
    for _ in range(2):
        fast(torch.randn(32, 64)).sum().backward()
    [record] = lampwork.versions(fast)
    assert record.calls and record.kernels
    return record


def test_no_config_means_the_defaults():
    transform, original = CompileTransform(None), model()
    assert dataclasses.asdict(transform.cfg) == {"compile_kwargs": {}, "activation_memory_budget": 1.0}
    assert trained_record(transform.apply(original, device="cpu")).saved_bytes > 0
    assert lampwork.versions(original) == []


@pytest.mark.parametrize(
    "cfg",
    [
        CompileTransformConfig(activation_memory_budget=0.0),
        CompileTransformConfig({"backend": "lampwork", "options": {"activation_memory_budget": 0}}),
        {"_name": "compile", "compile_kwargs": {"activation_memory_budget": "1KiB"}},
    ],
)
def test_a_budget_belongs_to_one_model(cfg):
    lean, plain = CompileTransform(cfg).apply(model()), CompileTransform().apply(model())
    assert trained_record(lean).saved_bytes == 0 < trained_record(plain).saved_bytes


def test_another_back_end_is_given_the_budget():
    from torch._functorch import config

    seen = []

    def backend(graph, inputs):
        seen.append(config.activation_memory_budget)
        return graph.forward

    fast = CompileTransform(CompileTransformConfig({"backend": backend}, 0.25)).apply(model())
    for _ in range(2):
        fast(torch.randn(1, 64)).sum().backward()
    assert (seen, config.activation_memory_budget) == ([0.25], 1.0)


def test_a_yaml_file_is_applied_in_order(tmp_path):
    path = tmp_path / "train.yaml"
    path.write_text(
        """
        steps: 3
        model_transforms:
          - {_name: note, text: first}
          - _name: ddp
          - _name: fully_shard
          - {_name: note, text: second}
          - _name: compile
            compile_kwargs: {fullgraph: true}
            activation_memory_budget: 0
        """
    )
    fast = apply_model_transforms(model(), path, rank=0)
    assert fast.notes == [("first", {"rank": 0}), ("second", {"rank": 0})]
    assert trained_record(fast).saved_bytes == 0


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("share", ["0.5", "5e-1", "${share}"])
def test_a_yaml_file_as_people_write_it(tmp_path, encoding, share):
    lines = ["# Réglages", "share: .5", "model_transforms:", "- _name: compile", "  compile_kwargs:"]
    path = tmp_path / "train.yaml"
    path.write_bytes("\r\n".join([*lines, f"  activation_memory_budget: {share}"]).encode(encoding))
    assert [transform.cfg for transform in build_model_transforms(path)] == [CompileTransformConfig({}, 0.5)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model_transforms: [", "not valid YAML"),
        ("", "is empty"),
        ("a: 1\nb:\xc2\xa02\nc: 3", "Line 2 has a no-break space"),
        ("# Réglages\nmodel_transforms: []", "UTF-8"),
        ("model_transforms:\n- _name: ddp\n  _name: compile", "'_name' is repeated.*line 3"),
        ("model_transforms:\n- _name: ${nmae}", "nmae"),
    ],
)
def test_a_bad_file_is_named(tmp_path, text, message):
    (tmp_path / "bad.yaml").write_text(text, encoding="cp1252")
    with pytest.raises(lampwork.SettingsError, match=rf"(?s)bad\.yaml.*{message}"):
        build_model_transforms(tmp_path / "bad.yaml")


def test_omegaconf_interpolations_are_resolved():
    entry = {"_name": "compile", "activation_memory_budget": "${share}", "compile_kwargs": {"options": "${options}"}}
    config = omegaconf.OmegaConf.create({"share": 0.5, "options": {"recompile_limit": 2}, "model_transforms": [entry]})
    expected = CompileTransformConfig({"options": {"recompile_limit": 2}}, 0.5)
    [whole], [section] = build_model_transforms(config), build_model_transforms(config.model_transforms)
    assert whole.cfg == section.cfg == CompileTransform(config.model_transforms[0]).cfg == expected
    assert type(whole.cfg.compile_kwargs["options"]) is dict


def test_values_take_their_annotated_types():
    entry = {"_name": "note", "text": "a", "weight": 2, "counts": [1, 2], "side": "right", "window": {"width": 3}}
    [note] = build_model_transforms([entry])
    assert note.cfg == NoteConfig("a", 2, (1, 2), Side.right, "fast", Window(3))


def test_compile_should_come_last():
    with pytest.warns(lampwork.LampworkWarning, match="not the last"):
        apply_model_transforms(model(), [{"_name": "compile"}, Note(NoteConfig("late"))])


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"_name": "compil"}, "'compil': did you mean 'compile'"),
        ({"name": "compile"}, "'_name'"),
        ("compile", "'_name'"),
        ({"_name": "compile", "memory_budget": 0.5}, "'memory_budget': did you mean 'activation_memory_budget'"),
        ({"_name": "compile", "activation_memory_budget": 1.5}, "activation_memory_budget.*1.5"),
        ({"_name": "compile", "activation_memory_budget": "lots"}, "activation_memory_budget.*lots"),
        ({"_name": "compile", "activation_memory_budget": True}, "activation_memory_budget.*True"),
        ({"_name": "compile", "compile_kwargs": ["fullgraph"]}, "compile_kwargs must be"),
        ({"_name": "compile", "compile_kwargs": {"recompile_limt": 1}}, "recompile_limt"),
        ({"_name": "compile", "compile_kwargs": {"fullgraph": "yes"}}, "fullgraph.*yes"),
        (
            {"_name": "compile", "compile_kwargs": {"activation_memory_budget": 0.2}, "activation_memory_budget": 0.5},
            "give only one",
        ),
        ({"_name": "ddp", "static_graph": 1}, "static_graph must be bool"),
        ({"_name": "fully_shard", "modules": "Linear"}, "modules must be list"),
        ({"_name": "note"}, "'text' is missing"),
        ({"_name": "note", "text": "a", "weight": "1e-3"}, "weight must be float, not '1e-3'"),
        ({"_name": "note", "text": "a", "counts": [1, "2"]}, r"counts\[1\] must be int"),
        ({"_name": "note", "text": "a", "mode": "exakt"}, "did you mean 'exact'"),
        ({"_name": "note", "text": "a", "window": {"widht": 1}}, "did you mean 'width'"),
    ],
)
def test_a_mistake_is_named_with_its_place(entry, message):
    with pytest.raises(lampwork.SettingsError, match=rf"model_transforms\[1\]: .*{message}"):
        build_model_transforms([{"_name": "ddp"}, entry])


def test_other_mistakes():
    for source, message in [
        ({"transforms": []}, "no 'model_transforms'"),
        ({"model_transforms": {"_name": "compile"}}, "must be a list"),
        ([{"_name": "fully_shard", "modules": ["Lineal"]}], "did you mean 'Linear'"),
    ]:
        with pytest.raises(lampwork.SettingsError, match=message):
            apply_model_transforms(model(), source)
    with pytest.raises(lampwork.SettingsError, match="already belongs"):
        register_model_transform("compile", NoteConfig)(Note)
    with pytest.raises(lampwork.SettingsError, match="must be a dataclass"):
        register_model_transform("other", dict)
