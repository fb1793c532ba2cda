"""The settings of one compiled callable."""

from __future__ import annotations

import dataclasses
import os
import re
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from lampwork.errors import LampworkWarning, SettingsError

# torch.compile's modes trade Inductor's compile time for speed. We have one way to compile, so they all mean it.
MODES = ("default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")


@dataclasses.dataclass(frozen=True, slots=True)
class Budget:
    """How much the forward pass may save for the backward pass. Exactly one field is set."""

    share: float | None = None  # of what the fastest cut saves
    size: int | None = None  # in bytes


@dataclasses.dataclass(frozen=True, slots=True)
class Settings:
    target: str | None = None  # a CPU level; None is this machine's best
    require_full_compilation: bool = False  # raise if any operator would run in PyTorch
    recompile_limit: int = 8  # versions kept per callable
    on_miss: str = "compile"  # for a call that no version serves; or "eager", or "error"
    activation_memory_budget: float | str | None = None  # a share from 0 to 1, or a size such as "512MiB"
    verify: bool = False  # compare each new version with eager
    debug: bool = False  # log every decision, and trace
    trace_dir: str | os.PathLike[str] | None = None  # where every stage is written
    fw_compiler: Callable[..., Any] | None = None  # a user's function from an FX graph and inputs to a callable
    bw_compiler: Callable[..., Any] | None = None

    def __post_init__(self) -> None:
        if self.target is not None:
            from lampwork.codegen.cpu.target import TARGET_NAMES

            if not isinstance(self.target, str) or self.target not in TARGET_NAMES:
                raise unknown("target", self.target, TARGET_NAMES)
        if not isinstance(self.require_full_compilation, bool):
            raise SettingsError(f"require_full_compilation must be a bool, not {self.require_full_compilation!r}")
        if type(self.recompile_limit) is not int or self.recompile_limit < 1:
            raise SettingsError(f"recompile_limit must be a positive integer, not {self.recompile_limit!r}")
        if self.on_miss not in ("compile", "eager", "error"):
            raise unknown("on_miss", self.on_miss, ("compile", "eager", "error"))
        self.parsed_budget()

    def parsed_budget(self) -> Budget | None:
        """`activation_memory_budget`, or None if it wasn't given."""
        given = self.activation_memory_budget
        if given is None:
            return None
        if isinstance(given, int | float) and not isinstance(given, bool) and 0 <= given <= 1:
            return Budget(share=float(given))
        size = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([KMGT])(I?))?B", given.upper()) if isinstance(given, str) else None
        if size is None:
            raise SettingsError(
                f'activation_memory_budget must be a share from 0 to 1, or a size such as "512MiB", not {given!r}'
            )
        unit = (1024 if size[3] else 1000) ** " KMGT".index(size[2] or " ")
        return Budget(size=int(float(size[1]) * unit))

    def updated(
        self, mode: str | None = None, options: Mapping[str, Any] | None = None, /, **keywords: Any
    ) -> Settings:
        """These settings, overridden by `torch.compile`'s `options` and then by keywords."""
        if mode is not None and mode not in MODES:
            raise unknown("mode", mode, MODES)
        if options is not None and not isinstance(options, Mapping):
            raise SettingsError(f"options must be a mapping of names to values, not {type(options).__name__}")
        names = [field.name for field in dataclasses.fields(self)]
        chosen = dict(options or {})
        ignored = [name for name in chosen if name not in names and _is_inductor_option(name)]
        chosen = {name: value for name, value in chosen.items() if name not in ignored} | keywords
        for name in chosen:
            if name not in names:
                raise unknown("setting", name, names)
        if ignored:
            warnings.warn(f"Lampwork ignores Inductor's options: {', '.join(ignored)}", LampworkWarning, stacklevel=3)
        return dataclasses.replace(self, **chosen)


def unknown(kind: str, given: object, valid: Iterable[str]) -> SettingsError:
    """The error for a name that is not among the valid ones."""
    import difflib

    names = list(valid)
    [nearest] = difflib.get_close_matches(str(given), names, n=1, cutoff=0)
    return SettingsError(f"unknown {kind} {given!r}: did you mean {nearest!r}? The choices are {', '.join(names)}.")


def disabled_by_environment() -> bool:
    return os.environ.get("LAMPWORK_DISABLE", "").strip().lower() not in ("", "0", "false", "no", "off")


def _is_inductor_option(name: object) -> bool:
    from torch._inductor import list_options

    return isinstance(name, str) and name.replace("-", "_") in list_options()
