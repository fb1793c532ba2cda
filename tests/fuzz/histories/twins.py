"""A compiled model and an eager one, to which the same things are done.

Each method under `@step` is something that a user may do, with a strategy for each argument. To fuzz a new feature, add
a step, or an entry to `SETTINGS` or `SWITCHES`. The two models' state is compared after every step.
"""

import collections
import contextlib
import copy
import os
import pickle
import tempfile

import torch
from hypothesis import strategies as st
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import parametrize

import lampwork
from fuzz.histories.comparing import Raised, align, assert_same, gradients_of, outcome, state_of
from fuzz.histories.layers import WIDTH, WORDS, Model

STEPS = {}  # by name: how often to take it, and its arguments' strategies
SETTINGS = {
    "dynamic": [None, False, True, {"x": {1: (1, 12)}, "tokens": {1: (1, 12)}}],
    "recompile_limit": [8, 3],
    "activation_memory_budget": [1.0, 0.5, 0.0],
    "freeze": [False, True],
    "min_block_size": [1, 3],
    "torch_executed_ops": [[], ["aten.addmm"], ["aten.add", "aten.tanh"]],
    "verify": [False, True],
    "on_miss": ["compile", "background"],
}
SWITCHES = {
    "autocast": lambda: torch.autocast("cpu"),
    "deterministic": lambda: _deterministic(),
    "anomalies": lambda: torch.autograd.set_detect_anomaly(True),
    "plain attention": lambda: sdpa_kernel(SDPBackend.MATH),
    "wide default": lambda: _wide_default(),
}
totals = collections.Counter()


def step(weight=1, **arguments):
    """A list stands for a choice among its elements, the simplest first."""

    def register(method):
        strategies = {name: st.sampled_from(a) if isinstance(a, list) else a for name, a in arguments.items()}
        STEPS[method.__name__] = weight, strategies
        return method

    return register


some = st.integers(0, 7)  # picks a layer or a tensor, modulo their number


class Twins:
    def __init__(self, layers, dtype="float32", route="module", **settings):
        self.route, self.settings, self.dtype = route, settings, getattr(torch, dtype)
        torch.manual_seed(0)
        self.eager = Model(layers).to(self.dtype)
        self.model = copy.deepcopy(self.eager)
        self.fast = self._compile(lampwork.compile)
        self.shape, self.layout, self.gain, self.position = (2, 4), "dense", 0.5, 0
        self.grad_mode, self.switches, self.stance = "no_grad", set(), "default"
        self.switches_used, self.seed, self.pending = set(), 0, []
        self.precision = self.dtype  # the narrowest type that went into what is next compared

    def _compile(self, compile, *examples):
        model = self.model
        target = (lambda x, tokens, *rest: model(x, tokens, *rest)) if self.route == "function" else model
        return compile(target, *examples, inplace=self.route == "inplace", **self.settings)

    def _arguments(self, requires_grad=False):
        source, (batch, length) = torch.Generator().manual_seed(self.seed), self.shape
        x = torch.randn(batch, length, WIDTH, generator=source).to(self.dtype)
        if self.layout == "transposed":
            x = x.transpose(0, 1).contiguous().transpose(0, 1)
        elif self.layout == "sliced":
            x = x.repeat(1, 1, 2)[..., 3 : 3 + WIDTH]
        tokens = torch.randint(WORDS, self.shape, generator=source)
        return x.requires_grad_(requires_grad), tokens, self.gain, self.position

    @contextlib.contextmanager
    def _modes(self):
        with contextlib.ExitStack() as stack:
            stack.enter_context(getattr(torch, self.grad_mode)())
            for name in sorted(self.switches):
                stack.enter_context(SWITCHES[name]())
            self.switches_used |= self.switches
            self.precision = self._narrowest()
            if self.stance != "default":
                stack.enter_context(torch.compiler.set_stance(self.stance))
            yield

    def _narrowest(self):
        return torch.bfloat16 if "autocast" in self.switches else self.dtype

    def _runs(self):
        return sum(version.calls for version in lampwork.versions(self.fast) if version.kernels)

    def _call(self, requires_grad=False, spoil=lambda *arguments: arguments):
        """Gives each twin's input and result, ours first."""
        self.seed += 1
        if self.seed % 2:  # the other calls race with what is being built in the background
            lampwork.wait()
        before, seen, made = self._runs(), [], []
        for model in (self.fast, self.eager):
            arguments = spoil(*self._arguments(requires_grad))
            torch.manual_seed(self.seed)
            with self._modes():
                result, random_state = outcome(lambda: model(*arguments))  # noqa: B023
            seen.append((result, random_state, arguments))
            made.append((arguments[0], result))
        totals.update({"calls": 1, "compiled calls": int(self._runs() > before)})
        for what, ours, eager in zip(("result", "random state", "arguments"), *seen):
            assert_same(ours, eager, self.precision, what)
        self.check()
        return made

    def check(self):
        for read in (state_of, gradients_of):
            ours, eager = read(self.model), read(self.eager)
            assert_same(ours, eager, self.precision, read.__name__, checks_layout=read is state_of)
            align(eager, ours)
        self.precision = self.dtype

    def _both(self):
        """For a change to the weights. Whether that spoils a backward pass depends on what each twin has saved."""
        self.backward()
        return self.model, self.eager

    # Calls

    @step(
        12,
        times=[2, 3, 1, 5],
        shape=st.none() | st.tuples(st.integers(1, 4), st.integers(1, 12)),
        requires_grad=[False, False, True],
        then=["backward", "keep", "drop", "twice", "hook", "edit", "feature", "second order"],
    )
    def call(self, times, shape, requires_grad, then):
        self.shape = shape or self.shape
        for _ in range(times):
            made = self._call(requires_grad)
            if type(result := made[1][1]) is not Raised and result["y"].requires_grad and then != "drop":
                self.pending.append((made, then, self._narrowest()))
                if then != "keep":
                    self.backward()

    @step(4, change=["length", "batch", "gain", "position", "temperature"], by=[1, 2, -1])
    def sweep(self, change, by):
        """Enough calls, each unlike the last, to make a symbolic version and to run it."""
        for _ in range(5):
            batch, length = self.shape
            if change == "length":
                self.shape = batch, (length + by - 1) % 12 + 1
            elif change == "batch":
                self.shape = (batch + by - 1) % 5 + 1, length
            elif change == "gain":
                self.gain = (self.gain + by / 4 + 1) % 3 - 1
            elif change == "position":
                self.position = (self.position + by) % 9
            else:
                self.model.temperature = self.eager.temperature = (self.eager.temperature + by / 4) % 2
            self.call(1, None, False, "backward")

    @step(layout=["dense", "transposed", "sliced"], gain=[0.5, 0.0, 1, -2, 1.0], position=[0, 1, 7, -1])
    def arguments(self, layout, gain, position):
        self.layout, self.gain, self.position = layout, gain, position

    @step(2, how=["token", "refusal", "width"])
    def bad_call(self, how):
        def spoil(x, tokens, *rest):
            if how == "token":
                tokens[-1, -1] = WORDS
            return x[..., 1:] if how == "width" else x, tokens, *rest

        self.model.refuses = self.eager.refuses = how == "refusal"
        self._call(spoil=spoil)
        self.model.refuses = self.eager.refuses = False

    @step()
    def backward(self):
        for made, how, precision in self.pending:
            self.precision = precision
            ours, eager = (outcome(lambda: _differentiate(*each, how))[0] for each in made)  # noqa: B023
            if type(eager) is Raised:  # as when it has saved a tensor that we needn't, or lacks a second derivative
                self.model.zero_grad(), self.eager.zero_grad()
            else:
                totals["backward passes"] += 1
                assert_same(ours, eager, self.precision, f"gradients ({how})", checks_layout=False)
            self.check()
        self.pending.clear()

    @step(3, optimizer=["SGD", "Adam", "AdamW"], kind=["plain", "foreach", "fused"], grows=[False, True])
    def whole_steps(self, optimizer, kind, grows):
        """The backward pass, clipping and the update inside one compiled call, at a rate that changes."""
        self.backward()
        # A large epsilon keeps Adam from magnifying the rounding of a gradient near zero.
        options = ({"momentum": 0.5} if optimizer == "SGD" else {"eps": 0.5}) | (
            {} if kind == "plain" else {kind: True}
        )
        optimizers = [getattr(torch.optim, optimizer)(model.parameters(), **options) for model in self._both()]
        fast = lampwork.compile(_train, activation_memory_budget=self.settings.get("activation_memory_budget", 1.0))
        for number in range(6):
            self.seed, seen = self.seed + 1, []
            self.shape = self.shape[0], (self.shape[1] + grows - 1) % 12 + 1
            for train, model, each in zip((fast, _train), (self.model, self.eager), optimizers):
                each.param_groups[0]["lr"], arguments = 0.25 / (number + 1), self._arguments()
                torch.manual_seed(self.seed)
                with self._modes():
                    seen.append(outcome(lambda: train(model, each, arguments)))  # noqa: B023
            for what, ours, eager in zip(("whole step", "random state"), *seen):
                assert_same(ours, eager, self.precision, what)
            self.check()
        totals["whole steps"] += sum(version.calls for version in lampwork.versions(fast) if version.kernels)

    # Modes

    @step(4, mode=["no_grad", "enable_grad", "enable_grad", "inference_mode"])
    def grad(self, mode):
        self.grad_mode = mode

    @step(3, name=["autocast", *SWITCHES])
    def toggle(self, name):
        self.switches ^= {name}

    @step(stance=["force_eager", "eager_on_recompile"])
    def call_under_stance(self, stance):
        self.stance = stance
        self.call(1, None, False, "backward")
        self.stance = "default"

    @step(2, flag=[False, True], layer=st.none() | some)
    def train(self, flag, layer):
        for model in (self.model, self.eager):
            (model if layer is None else _pick(model.layers, layer)).train(flag)

    # Changes to the model

    @step(2, kind=["plain", "foreach", "fused"], keeps_gradients=[False, True])
    def optimise(self, kind, keeps_gradients):
        for model in self._both():
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            torch.optim.SGD(model.parameters(), lr=0.25, **({} if kind == "plain" else {kind: True})).step()
            model.zero_grad(set_to_none=not keeps_gradients)

    @step(3, which=st.integers(0, 15), how=["in place", "through data", "assign data", "replace", "load"])
    def write(self, which, how):
        for model in self._both():
            tensors = [pair for pair in model.state_dict(keep_vars=True).items() if pair[1].is_floating_point()]
            name, tensor = _pick(tensors, which)
            with torch.inference_mode() if tensor.is_inference() else torch.no_grad():
                values = tensor.flip(0) * 0.75 + 0.125
                if how == "in place":
                    tensor.copy_(values)
                elif how == "through data":
                    tensor.data.copy_(values)
                elif how == "assign data":
                    tensor.data = values
                else:
                    model.load_state_dict({name: values}, strict=False, assign=how == "replace")

    @step(which=some)
    def toggle_requires_grad(self, which):
        for model in self._both():
            weight = _pick(model.parameters(), which)
            weight.requires_grad_(not weight.requires_grad)

    @step(2, layer=some, kind=["result", "argument", "gradient", "remove"])
    def hook(self, layer, kind):
        for model in self._both():
            module = _pick([model.first, *model.layers], layer)
            if kind == "result":
                module.register_forward_hook(_soften_result)
            elif kind == "argument":
                module.register_forward_pre_hook(_halve_argument)
            elif kind == "gradient" and (weight := _pick(model.parameters(), layer)).requires_grad:
                weight.register_hook(torch.neg)
            elif kind == "remove":
                for each in model.modules():
                    each._forward_hooks.clear(), each._forward_pre_hooks.clear()

    @step()
    def toggle_parametrization(self):
        for model in self._both():
            if parametrize.is_parametrized(model.first):
                parametrize.remove_parametrizations(model.first, "weight")
            else:
                parametrize.register_parametrization(model.first, "weight", nn.Tanh())

    @step()
    def cast(self):
        self.backward()
        self.dtype = torch.float32 if self.dtype is torch.float64 else torch.float64
        for model in self._both():
            model.to(self.dtype)

    # Lampwork's own functions, none of which may change what a model computes

    def _try_out(self, function, goes_backward=False):
        """Eager's errors for the present arguments may come out. Gives None then."""
        self.backward()
        arguments, random_state = self._arguments(), torch.get_rng_state()
        with self._modes():
            result, left = outcome(lambda: function(arguments))
            assert torch.equal(left, random_state), "the random state has moved"
            if type(result) is not Raised:
                return result
            # The ranges begin at one row, which a batch norm refuses.
            is_refused = type(result.error) is ValueError and "more than 1 value per channel" in str(result.error)
            if not is_refused:
                expected = outcome(lambda: _copied(self.eager)(*arguments))[0]
                if goes_backward and type(expected) is not Raised and (loss := expected["mean"]).requires_grad:
                    expected = outcome(loss.backward)[0]
                assert_same(result, expected, self.precision, "trial")
        return None

    @step(2)
    def precompile(self):
        fast = self._try_out(lambda arguments: self._compile(lampwork.precompile, arguments))
        self.fast = self.fast if fast is None else fast

    @step()
    def explain(self):
        self._try_out(lambda arguments: lampwork.explain(self.fast, *arguments), goes_backward=True)

    @step(2, live_weights=[False, True], precompiles=[True, False])
    def save_and_load(self, live_weights, precompiles):
        if precompiles:
            self.precompile()
        if self.switches_used & {"autocast", "wide default"}:  # a file fixes the modes that its versions were made in
            return
        if any(type(layer).__name__ == "Slope" for layer in self.eager.modules()):  # which asks for the grad mode
            return
        self.backward()
        live_weights &= not self.settings.get("freeze")
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            try:
                lampwork.save(self.fast, path := os.path.join(folder, "model.lamp"), weights=not live_weights)
            except lampwork.ArtifactError:
                return
            eager, loaded = _copied(self.eager), lampwork.load(path, _copied(self.eager) if live_weights else None)
            for _ in range(2):
                self.seed += 1
                seen = []
                for model in (loaded, eager):
                    torch.manual_seed(self.seed)
                    seen.append(outcome(lambda: dict(model(*self._arguments())))[0])  # noqa: B023
                if type(seen[0]) is Raised and (type(seen[1]) is Raised or type(seen[0].error) is lampwork.MissError):
                    return
                totals["calls of saved files"] += 1
                assert_same(*seen, self.precision, "loaded", checks_layout=False)

    @step(how=["deepcopy", "pickle"])
    def duplicate(self, how):
        self.backward()
        can_pickle = how == "pickle" and not any(map(parametrize.is_parametrized, self.eager.modules()))
        duplicate = (lambda model: pickle.loads(pickle.dumps(model))) if can_pickle else copy.deepcopy
        self.eager = duplicate(self.eager)
        if self.route == "function":
            self.model = duplicate(self.model)
            self.fast = self._compile(lampwork.compile)
        else:
            self.model = self.fast = duplicate(self.fast)

    @step()
    def reset(self):
        lampwork.reset()


def _train(model, optimizer, arguments):
    optimizer.zero_grad()
    result = model(*arguments)
    loss = result["mean"] + result["y"].sin().mean()
    loss.backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    return loss.detach(), norm


def _differentiate(x, result, how):
    y, feature, mean = result.values()
    if how == "edit":
        y.mul_(2)
    if how == "hook":
        feature.register_hook(torch.neg)
        y.retain_grad()
    loss = mean + (y * torch.arange(y.numel()).cos().view(y.shape)).mean()
    if how == "feature":
        return torch.autograd.grad(loss, feature)
    if how == "second order":
        [slope] = torch.autograd.grad(loss, x, create_graph=True)
        loss = loss + slope.square().sum()
    if how == "twice":
        mean.backward(retain_graph=True)
    loss.backward()
    return x.grad, y.grad if how == "hook" else None


@contextlib.contextmanager
def _deterministic():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@contextlib.contextmanager
def _wide_default():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def _copied(model):
    with torch.inference_mode(False):
        return copy.deepcopy(model)


def _pick(things, number):
    things = list(things)
    return things[number % len(things)]


def _soften_result(module, arguments, result):
    return result.tanh()


def _halve_argument(module, arguments):
    return arguments[0] / 2, *arguments[1:]
