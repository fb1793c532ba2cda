"""The kinds of statement that the fuzzer writes. A rule adds one statement to a draft, or a few."""

import math

from fuzz.draft import FLOATS, INTEGERS, Unsuitable
from fuzz.program import Freedom

ROUNDING, SIGN_OF_ZERO = Freedom.ROUNDING, Freedom.SIGN_OF_ZERO
RULES = {}
NOT_SCALAR = range(1, 6)


def rule(weight):
    return lambda function: RULES.setdefault(function, weight) and function


# Elementwise


@rule(8)
def smooth_function(d):
    x = d.pick("f")
    methods = "exp tanh sigmoid sin cos erf expm1 atan square reciprocal sqrt rsqrt log log1p log2 exp2 asinh"
    functions = "gelu silu softplus elu hardswish mish leaky_relu logsigmoid hardsigmoid"
    others = [f"F.gelu({x}, approximate='tanh')", f"({x}.abs() + 0.5).log()", f"{x} ** {d.one_of(2, 3, -1, 0.5, 1.7)}"]
    method, function = d.one_of(*methods.split()), d.one_of(*functions.split())
    d.emit(d.one_of(f"{x}.{method}()", f"{x}.{method}()", f"F.{function}({x})", d.one_of(*others)), ROUNDING)


@rule(4)
def exact_function(d):
    x = d.pick()
    if d.chance(0.5):
        d.emit(d.one_of(f"{x}.relu()", f"{x}.clamp(-1, 2)", f"{x}.clamp(min=0)", f"F.relu6({x})"), SIGN_OF_ZERO)
    else:
        methods = "neg abs floor ceil trunc round sign isnan isinf logical_not bitwise_not clone contiguous"
        d.emit(f"{x}.{d.one_of(*methods.split())}()")


@rule(12)
def arithmetic(d):
    x = d.pick()
    y = d.partner(x) if d.chance(0.8) else d.one_of("2", "0.5", "-3", "0", "1", "0.1", f"{x}.numel()")
    x, y = (y, x) if d.chance(0.3) else (x, y)
    sign = d.one_of("+", "+", "-", "*", "*", "/")
    # A product may fuse with a sum, and a quotient by a number may become a product.
    d.emit(f"{x} {sign} {y}", ROUNDING if sign in "*/" else Freedom.NONE)


@rule(4)
def choice(d):
    x = d.pick()
    y = d.partner(x)
    if d.chance(0.3):
        d.emit(f"torch.{d.one_of('maximum', 'minimum')}({x}, {y})", SIGN_OF_ZERO)
        return
    mask = d.emit(f"{x} {d.one_of('<', '<=', '>', '>=', '==', '!=')} {d.one_of(y, y, 0, 0.5)}")
    mask = d.partner(x, "b") if d.chance(0.3) else mask
    fill = d.one_of("0", "1", "-inf", "2.5")
    d.emit(d.one_of(f"torch.where({mask}, {x}, {d.partner(x)})", f"{x}.masked_fill({mask}, {fill})", f"{x} * {mask}"))


@rule(2)
def integer_arithmetic(d):
    x = d.pick("ib")
    y = d.partner(x, "ib")
    divisor = d.one_of(f"({y} % 5 + 1)", f"(-2 - {y}.long() % 5)", "3", "-4")
    truncated = f"torch.div({x}, {divisor}, rounding_mode='trunc')"
    bitwise = f"{x} {d.one_of('&', '|', '^', '<<', '>>')} {d.one_of(y, 2)}"
    d.emit(d.one_of(f"{x} // {divisor}", f"{x} % {divisor}", f"{x}.fmod({divisor})", truncated, bitwise, bitwise))


@rule(3)
def cast(d):
    x, dtype = d.pick(), d.one_of(*FLOATS[6:], *INTEGERS[1:], "bool")
    if "float" in d.dtype(x) and "int" in dtype:
        # Out of range, the conversion is undefined.
        x = d.emit(f"{x}.nan_to_num(0.0).clamp({0 if dtype == 'uint8' else -100}, 100)", SIGN_OF_ZERO)
    d.emit(f"{x}.to(torch.{dtype})")


@rule(2)
def made_from_sizes(d):
    x = d.pick(ranks=NOT_SCALAR)
    positions = f"torch.arange({x}.shape[-1])"
    filled = f"torch.full_like({x}, {d.one_of(0, 1, 3)})"
    d.emit(
        d.one_of(
            f"{x} + {positions}", f"{positions} % 3 == 0", filled, f"{x}.tril({d.one_of(0, 1, -2)})", f"{x}.triu()"
        )
    )


# Views and copies


def random_slice(d, x):
    parts = [":", ":", ":", "1:", ":-1", "::2", "1::3", "2:9", "-3:", "0", "-1", ":1"]
    return ", ".join(d.one_of(*parts, f":{x}.shape[{dim}] // 2") for dim in range(d.rank(x)))


@rule(4)
def sliced(d):
    x = d.pick(ranks=NOT_SCALAR)
    piece = f"{x}.{d.one_of('chunk', 'split')}({d.one_of(2, 3)}, {d.dim(x)})[{d.one_of(0, 1, -1)}]"
    d.emit(piece if d.chance(0.25) else f"{x}[{random_slice(d, x)}]")


@rule(4)
def permuted(d):
    x = d.pick(ranks=range(2, 6))
    d.emit(f"{x}.permute({d.random.sample(range(d.rank(x)), d.rank(x))}){d.one_of('', '', '.contiguous()')}")


@rule(5)
def reshaped(d):
    x = d.pick(ranks=NOT_SCALAR)
    dim = d.dim(x)
    factor = d.one_of(*[n for n in range(1, 65) if math.gcd(*d.shape(x)[dim]) % n == 0])
    sizes = ", ".join(f"{x}.shape[{dim}]" for dim in d.random.sample(range(d.rank(x)), d.rank(x)))
    split = f"unflatten({dim}, {d.one_of((factor, -1), (-1, factor))})"
    d.emit(
        f"{x}."
        + d.one_of(split, split, f"flatten({dim})", f"flatten(0, {dim})", f"reshape({sizes})", f"unsqueeze({dim})")
    )


@rule(3)
def rearranged(d):
    x = d.pick(ranks=range(1, 5))
    dim = d.dim(x)
    ones = [1] * d.rank(x)
    methods = [
        f"unsqueeze({dim}).expand({[-1] * dim + [d.one_of(2, 5, 17)] + [-1] * (d.rank(x) - dim)})",
        f"flip({dim})",
        f"roll({d.one_of(1, -2, 11)}, {dim})",
        f"unfold({dim}, {d.one_of(2, 3)}, {d.one_of(1, 2, 3)})",
        f"diagonal({d.one_of(0, 1, -1)}, {dim}, {d.dim(x)})",
        f"repeat({[*ones[:dim], d.one_of(2, 3), *ones[dim + 1 :]]})",
        f"repeat_interleave({d.one_of(2, 3)}, {dim})",
    ]
    d.emit(f"{x}.{d.one_of(*methods)}")


@rule(4)
def joined(d):
    x = d.pick(ranks=range(1, 5))
    dim, function, parts = d.dim(x), d.one_of("cat", "cat", "stack"), [x]
    for _ in range(d.one_of(1, 1, 2, 4)):
        shape = d.shape(x)
        if function == "cat" and d.chance(0.5):
            shape[dim] = d.size(40)
        parts.insert(d.random.randint(0, len(parts)), d.shaped(shape, d.dtype(x)))
    d.emit(f"torch.{function}([{', '.join(parts)}], {dim})")


@rule(3)
def reassembled(d):
    """Each piece is then read under a condition, at a place that may look like the whole tensor's."""
    x = d.pick(ranks=range(1, 5))
    dim = d.one_of(0, d.dim(x))
    is_short = max(d.shape(x)[dim]) < 10
    pieces = f"{x}.{d.one_of('chunk(2, ', 'chunk(3, ', *['unbind(', 'split(1, '] * is_short)}{dim})"
    piece = d.one_of("p", "p", "p.flatten()", "p.flatten()", "p.flatten() * 2", "p.reshape(1, -1)")
    d.emit(f"torch.cat([{piece} for p in {pieces}]{d.one_of('', '', '[::-1]')}, {d.one_of(0, -1)})")


@rule(3)
def padded(d):
    x = d.pick(ranks=NOT_SCALAR)
    amounts = [d.one_of(0, 1, 1, 2, 3, 9, -1) for _ in range(2 * d.random.randint(1, min(3, d.rank(x))))]
    mode = d.one_of("value=0", "value=1", "value=0", "mode='reflect'", "mode='replicate'", "mode='circular'")
    d.emit(f"F.pad({x}, {amounts if 'value' in mode else [abs(n) for n in amounts]}, {mode})")


def positions_in(d, x, dim, shape):
    return d.emit(f"{d.shaped(shape, 'int64')} % {x}.shape[{dim}]")


@rule(4)
def gathered(d):
    x = d.pick(ranks=range(1, 5))
    dim, shape = d.dim(x), d.shape(x)
    shape[dim] = d.size(70)
    form = d.one_of("gather", "select", "index", "pair")
    if form == "gather":
        d.emit(f"{x}.gather({dim}, {positions_in(d, x, dim, shape)})")
    elif form == "select":
        d.emit(f"{x}.index_select({dim}, {positions_in(d, x, dim, [shape[dim]])})")
    elif form == "index":
        d.emit(f"{x}[{':, ' * dim}{positions_in(d, x, dim, [d.size(5), shape[dim]])} - 1]")
    elif d.rank(x) > 1:
        d.emit(f"{x}[{positions_in(d, x, 0, [shape[dim]])}, ..., {positions_in(d, x, -1, [shape[dim]])}]")


@rule(2)
def scattered(d):
    x = d.pick(ranks=range(1, 5))
    dim, shape = d.dim(x), d.shape(x)
    shape[dim] = d.size(40)
    updates = d.shaped(shape, d.dtype(x))
    if d.chance(0.3):
        d.emit(f"{x}.index_add({dim}, {positions_in(d, x, dim, [shape[dim]])}, {updates})", ROUNDING)
        return
    # With repeated positions, only these have one right answer.
    start = f"({dim}, {positions_in(d, x, dim, shape)}"
    forms = [f"scatter_add{start}, {updates})", f"scatter{start}, 1)", f"scatter_reduce{start}, {updates}, 'amax')"]
    d.emit(f"{x}.{d.one_of(*forms)}", ROUNDING)


def may_overlap_itself(tensor):
    reach = 0
    for stride, size in sorted((stride, size) for stride, size in zip(tensor.stride(), tensor.shape) if size > 1):
        if stride <= reach:
            return True
        reach += stride * (size - 1)
    return False


@rule(5)
def written(d):
    x = d.pick()
    if d.rank(x) and d.chance(0.5):
        x = d.emit(f"{x}[{random_slice(d, x)}]")
    if any(may_overlap_itself(scope[x]) for scope in d.scopes):
        raise Unsuitable
    y = d.partner(x)
    if any(scope[x].untyped_storage().data_ptr() == scope[y].untyped_storage().data_ptr() for scope in d.scopes):
        y += ".clone()"  # eager's result is undefined if the two overlap in part
    exact = [f"add_({y})", f"sub_({y})", "add_(1)", "zero_()", "fill_(2)", "neg_()", f"masked_fill_({y} > 0, 1)"]
    if "int" not in d.dtype(x) or "float" not in d.dtype(y.removesuffix(".clone()")):
        exact += [f"copy_({y})"] * 2
    method, freedom = d.one_of(
        *[(d.one_of(*exact), Freedom.NONE)] * 3,
        (d.one_of(f"mul_({y})", "tanh_()"), ROUNDING),
        ("relu_()", SIGN_OF_ZERO),
    )
    d.emit(f"{x}.{method}", freedom, writes=True)


@rule(3)
def written_at_positions(d):
    """As a decoder's cache is, or an embedding's gradient."""
    x = d.pick(ranks=range(1, 5))
    if any(may_overlap_itself(scope[x]) for scope in d.scopes):
        raise Unsuitable
    dim, shape = d.dim(x), d.shape(x)
    adds = d.chance(0.4)
    shape[dim] = d.size(40) if adds else d.fixed(1)  # repeated positions have one right answer only in a sum
    positions, updates = positions_in(d, x, dim, [shape[dim]]), f"{d.shaped(shape, d.dtype(x))}.clone()"
    if adds:
        d.emit(f"{x}.index_add_({dim}, {positions}.clone(), {updates})", ROUNDING, writes=True)
    else:
        method = d.one_of(
            f"index_copy_({dim}, {positions}.clone(), {updates})", f"index_fill_({dim}, {positions}.clone(), 2)"
        )
        d.emit(f"{x}.{method}", writes=True)


# Reductions


@rule(9)
def reduced(d):
    x = d.pick(ranks=NOT_SCALAR)
    dims = sorted(d.random.sample(range(d.rank(x)), d.random.randint(1, d.rank(x)))) if d.chance(0.6) else [-1]
    keep = d.chance(0.6)
    name = d.one_of(
        "sum", "sum", "sum", "mean", "mean", "amax", "amin", "any", "all", "var", "logsumexp", "norm", "arg"
    )
    if name == "arg":
        d.emit(f"{x}.{d.one_of('argmax', 'argmin')}({dims[0]}, keepdim={keep})")
        return
    freedom = SIGN_OF_ZERO if name in ("amax", "amin", "any", "all") else ROUNDING
    result = d.emit(f"{x}.{name}(dim={dims}, keepdim={keep})", freedom)
    if keep and d.chance(0.5):
        d.emit(f"{x} {d.one_of('-', '*', '/')} {result}", ROUNDING)


@rule(2)
def scanned(d):
    x = d.pick(ranks=NOT_SCALAR)
    dim = d.dim(x)
    short = max(d.shape(x)[dim]) < 10  # so that no order of multiplying overflows
    forms = [f"cumsum({dim})", f"cummax({dim})[0]", f"max({dim})[0]", *[f"cumprod({dim})", f"prod({dim})"] * short]
    d.emit(f"{x}.{d.one_of(*forms)}", ROUNDING)


@rule(5)
def normalised(d):
    x = d.pick("f", NOT_SCALAR)
    form = d.one_of("softmax", "softmax", "log_softmax", "layer_norm", "layer_norm", "rms_norm", "group", "batch")
    if "softmax" in form:
        d.emit(f"{x}.{form}({d.one_of(-1, d.dim(x))})", ROUNDING)
        return
    count = d.one_of(1, 1, min(2, d.rank(x)))
    shape = d.shape(x)[-count:] if "norm" in form else d.shape(x)[1:2]
    weight, bias, mean, variance = (d.new_input(shape, d.dtype(x), finite=True) for _ in range(4))
    expressions = {
        "layer_norm": f"F.layer_norm({x}, {x}.shape[-{count}:], {weight}, {bias})",
        "rms_norm": f"F.rms_norm({x}, {x}.shape[-{count}:], {weight}, 1e-5)",
        "group": f"F.group_norm({x}, {d.one_of(1, 2, 3, 4)}, {weight}, {bias})",
        "batch": f"F.batch_norm({x}, {mean}.contiguous(), {variance}.abs().contiguous() + 0.5, {weight}, {bias})",
    }
    d.emit(expressions[form], ROUNDING)


# Products, windows and attention


@rule(10)
def multiplied(d):
    x = d.pick("f", range(1, 5))
    shape, dtype, other = d.shape(x), d.dtype(x), d.size(d.one_of(70, 260, 1100))
    batch = [d.one_of(size, size, d.fixed(1)) for size in shape[:-2]] if d.chance(0.5) else []
    form = d.one_of("linear", "linear", "right", "right", "left", "vector", "gram")
    if form == "linear":
        bias = d.one_of("None", d.new_input([other], dtype))
        d.emit(f"F.linear({x}, {d.shaped([other, shape[-1]], dtype)}, {bias})", ROUNDING)
    elif form == "left":
        d.emit(f"{d.shaped([*batch, other, shape[-2:][0]], dtype)} @ {x}", ROUNDING)
    elif form == "gram":
        if max(map(math.prod, zip(*shape[:-1], *shape[-2:-1])), default=0) < 300_000:
            d.emit(f"{x} @ {d.shaped(shape, dtype)}.transpose(-1, {-min(2, len(shape))})", ROUNDING)
    else:
        d.emit(f"{x} @ {d.shaped([shape[-1]] if form == 'vector' else [*batch, shape[-1], other], dtype)}", ROUNDING)


def image(d):
    """A value to slide a window over, and its number of spatial dimensions."""
    if d.matching("f", lambda name: d.rank(name) in (3, 4)) and d.chance(0.7):
        x = d.pick("f", (3, 4, 5))
    else:
        space = d.one_of([130], [33, 33], [33, 33], [9, 17], [7, 7, 7])
        channels = d.fixed(d.one_of(1, 3, 4, 8, 12, 16, 18, 33, 64))
        x = d.new_input([d.size(3), channels, *map(d.size, space)], d.main_float)
    return x, d.rank(x) - 2


def per_dimension(d, count, *choices):
    return [d.one_of(*choices)] * count if d.chance(0.7) else [d.one_of(*choices) for _ in range(count)]


@rule(6)
def convolved(d):
    x, space = image(d)
    channels = d.shape(x)[1]
    if len(set(channels)) > 1 or not 0 < channels[0] < 140:
        raise Unsuitable
    groups = d.one_of(1, 1, 1, channels[0], *[n for n in (2, 3, 4) if channels[0] % n == 0])
    filters = groups * (d.one_of(1, 1, 2, 7) if groups > 1 else d.one_of(1, 3, 6, 8, 13, 16, 32, 50))
    transposed = d.chance(0.12)
    sizes = [channels[0], filters // groups] if transposed else [filters, channels[0] // groups]
    # An infinite weight makes padding NaN in some of eager's kernels and not in others.
    weight = d.new_input(
        [d.fixed(n) for n in sizes + per_dimension(d, space, 1, 2, 3, 3, 3, 5)], d.dtype(x), finite=True
    )
    bias = d.one_of("None", d.new_input([d.fixed(filters)], d.dtype(x)))
    stride, padding, dilation = (per_dimension(d, space, *n) for n in ((1, 1, 1, 2, 3), (0, 1, 1, 2), (1, 1, 1, 2)))
    function = f"F.conv{'_transpose' * transposed}{space}d"
    d.emit(f"{function}({x}, {weight}, {bias}, {stride}, {padding}, dilation={dilation}, groups={groups})", ROUNDING)


@rule(3)
def pooled(d):
    x, space = image(d)
    window, stride, padding = (per_dimension(d, space, *n) for n in ((2, 3, 3), (1, 2, 2), (0, 1)))
    arguments = f"{space}d({x}, {window}, {stride}, {padding}, ceil_mode={d.chance(0.3)}"
    forms = [
        *[(f"F.max_pool{arguments})", SIGN_OF_ZERO)] * 2,
        (f"F.avg_pool{arguments}, count_include_pad={d.chance(0.5)})", ROUNDING),
        (f"F.adaptive_avg_pool{space}d({x}, {per_dimension(d, space, 1, 1, 2, 3)})", ROUNDING),
        (f"F.interpolate({x}, scale_factor={d.one_of(2, 3)})", Freedom.NONE),
    ]
    d.emit(*d.one_of(*forms))


@rule(4)
def attended(d):
    if d.matching("f", lambda name: d.rank(name) in (3, 4)) and d.chance(0.7):
        query = d.pick("f", (3, 4))
    else:
        query = d.new_input([d.size(3), d.fixed(d.one_of(1, 2, 4)), d.size(130), d.size(65)], d.main_float)
    (*batch, queries, depth), dtype = d.shape(query), d.dtype(query)
    keys = queries if d.chance(0.4) else d.size(260)
    if max(map(math.prod, zip(*batch, queries, keys))) > 1_000_000:
        raise Unsuitable
    options = [f"scale={d.one_of(0.3, 1.0)}"] * d.chance(0.3)
    if d.chance(0.3):
        options.append("is_causal=True")
    elif d.chance(0.6):
        shape = [size if d.chance(0.6) else d.fixed(1) for size in (*batch, queries)]
        options.append(f"attn_mask={d.new_input([*shape, keys], d.one_of('bool', dtype), finite=True)}")
    if len(batch) == 2 and all(heads % 2 == 0 for heads in batch[1]) and d.chance(0.4):
        batch[1] = tuple(heads // 2 for heads in batch[1])
        options.append("enable_gqa=True")
    key = d.shaped([*batch, keys, depth], dtype)
    value = d.shaped([*batch, keys, depth if d.chance(0.7) else d.size(65)], dtype)
    d.emit(f"F.scaled_dot_product_attention({', '.join([query, key, value, *options])})", Freedom.NON_FINITE)
