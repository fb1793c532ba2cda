"""The tests that fail on PyTorch 2.11, and why. `docs/platforms.md` says what that means for users."""

_FIXED_SIZES = "its C++ for matmul needs fixed sizes, inside attention with dropout and under transforms"

FAILURES = {
    "test_a_transformer_at_any_length": _FIXED_SIZES,
    "test_a_loss_of_a_jacobian_trains_the_weights": _FIXED_SIZES,
    **{
        f"test_a_transform_at_changing_sizes[{name}]": _FIXED_SIZES
        for name in ("per sample", "jacrev", "hessian", "draws")
    },
    "test_it_is_one_program[flex_attention]": "its flex_attention reads back a mode that it pushes, which is a cut",
    "test_a_stand_in_inside_another_model_is_captured_with_it": "its Dynamo can't follow a module's slots",
    "test_a_slice_of_the_databases_agrees_with_eager": "its bfloat16 remainder is NaN for a huge quotient",
}
CRASHES = {"test_one_version_serves_every_size[attention without heads-no_grad]": "its attention divides by zero"}
