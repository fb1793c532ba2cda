"""Known gaps, as data. They filter the comparisons, and the coverage page is generated from them."""

import json
import re
from pathlib import Path

from opinfo.cases import operators

# Written by coverage_page.py: what the last sweep ran, and what it left to PyTorch.
MEASURED = Path(__file__).with_name("measured.json")

# Where eager itself has no one answer, the comparison asks for less. Each entry is a pattern for names, and why.
ALLOWANCES = {
    "layout_only": [(r"(new_)?empty.*", "The values are uninitialised.")],
    "any_non_finite": [
        (
            r"(var|std)_mean.*|.*(batch|group|layer|instance)_?norm.*",
            "Given an infinity, eager's running mean and its folded scale and shift make NaN in some kernels only.",
        ),
    ],
    "ordinary_parameters": [
        (r".*conv.*\dd", "Some of eager's kernels multiply the padding by an infinite weight, and some skip it."),
        (
            r".*grid_sample.*",
            "Eager's kernels convert an infinite or NaN coordinate to an integer, which is undefined.",
        ),
    ],
    "ordinary_values": [
        (
            r".*scaled_dot_product_attention",
            "Eager's kernel drops NaN from a row's maximum or keeps it, depending on the vector lane.",
        ),
        (
            r"module.nn.(Transformer|MultiheadAttention).*",
            "For a row that is all masked, eager's fused kernel gives NaN and its unfused one gives zeros.",
        ),
    ],
    "ordinary_integers": [
        (r".*(ctc_loss|CTCLoss)", "Given a label that is no class, eager reads out of bounds. A saved model raises."),
    ],
    "either_zero": [
        (r".*softshrink", "Eager's vector code gives a positive zero, and its scalar code keeps the input's sign."),
        (
            r"f(max|min)|(max|min)(imum|.binary)|clamp_(max|min)",
            "Which of two equal zeros eager picks depends on the type, or on the vector lane.",
        ),
    ],
}


# Disagreements that stand, and what differs. The sweep still reports them.
FAULTS = {
    "nn.functional.multi_head_attention_forward": (
        "Rounding, in one ill-conditioned sample. Our error is 4.7e-6 and eager's 3e-7, but eager's reaches 8.8e-6 on "
        "inputs a rounding away."
    ),
    "module.nn.MultiheadAttention": "Rounding, in one sample of a second derivative: 2e-6, in terms that cancel.",
    "nn.functional.gelu": (
        "At infinity we give infinity. So does eager, but for its AVX-512 code on contiguous tensors, which gives NaN."
    ),
    **dict.fromkeys(
        [f"nn.functional.conv{kind}" for kind in ("1d", "2d", "3d", "_transpose1d", "_transpose3d")],
        "In bfloat16 with AVX-512, eager spreads NaN from an infinity to results that it has no part in. We don't, "
        "nor does eager in float32.",
    ),
    **dict.fromkeys(
        ["lu_unpack", "_segment_reduce.lengths"],
        "PyTorch runs it. At sizes that don't fit together it reads out of bounds, so two calls differ.",
    ),
    **dict.fromkeys(
        ["svd_lowrank", "pca_lowrank"],
        "Past the matrix's rank, rounding decides the sign of a singular vector.",
    ),
    "nn.functional.embedding": (
        "With `max_norm` and a bad index, eager rescales some rows and then raises. A saved file raises first."
    ),
    "nn.functional.embedding_bag": (
        "As for `embedding`. And PyTorch runs a call whose offsets go backwards, and leaves some results uninitialised."
    ),
    "nn.functional.max_pool2d": "Eager refuses a uint8 plane of over 255 pixels. A symbolic version pools it.",
    **dict.fromkeys(
        ["linalg.pinv", "linalg.pinv.hermitian"],
        "After a forward pass under autocast, eager's backward pass raises over its own mixed types. Ours gives the "
        "gradient.",
    ),
}


def disagreements(measured):
    """By entry, the types in which it disagrees, with the kind of version before the type unless that is static."""
    static, others = measured["disagree"], measured["disagree in kinds"]
    return {name: static.get(name, []) + others.get(name, []) for name in static | others}


def is_known(name, dtype):
    """Whether some sample of this operator or module, in this type, is known to leave work to PyTorch."""
    return dtype in json.loads(MEASURED.read_text())["gaps"].get(name, {}).get("types", ())


def reason(allowance, name):
    return next((why for pattern, why in ALLOWANCES[allowance] if re.fullmatch(pattern, name, re.IGNORECASE)), None)


def keeps_signed_zeros(name):
    elementwise = type(operators().get(name)).__name__ in ("UnaryUfuncInfo", "BinaryUfuncInfo")
    return elementwise and not reason("either_zero", name)
