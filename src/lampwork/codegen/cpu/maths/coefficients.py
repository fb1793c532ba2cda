"""Polynomials, lowest power first. Written by `scripts/fit_polynomials.py`."""

# exp(r) = 1 + r + r^2 P(r), to a relative error of 3.1e-09
EXP = (
    0.49999994,
    0.16666521,
    0.041668262,
    0.00836867,
    0.0013820912,
)

# exp(r) = 1 + r P(r), to a relative error of 9.2e-08
EXP_SHORT = (
    0.9999997,
    0.49999148,
    0.16667654,
    0.041898157,
    0.008289203,
)

# 2^r = 1 + r P(r), to a relative error of 3.0e-09
EXP2 = (
    0.6931472,
    0.24022648,
    0.0555036,
    0.009618506,
    0.0013390806,
    0.00015326463,
)

# expm1(r) = r + r^2 P(r), to a relative error of 1.4e-08
EXPM1 = (
    0.49999997,
    0.16666546,
    0.041667435,
    0.008366259,
    0.0013870646,
)

# log(1 + f) = f + f^2 P(f), to a relative error of 4.2e-09
LOG = (
    -0.49999988,
    0.33333325,
    -0.2500161,
    0.20002013,
    -0.1660843,
    0.14180596,
    -0.132475,
    0.12914729,
    -0.0762317,
)

# sin(r) = r + r^3 P(r^2), to a relative error of 4.6e-09
SIN = (
    -0.16666654,
    0.008332095,
    -0.0001950554,
)

# cos(r) = 1 + r^2 P(r^2), to a relative error of 1.5e-10
COS = (
    -0.5,
    0.04166664,
    -0.001388713,
    2.441208e-05,
)

# erf(x) = y / sqrt(1 + y^2), where y = x P(x^2), to a relative error of 5.2e-08
ERF = (
    1.1283792,
    0.34221905,
    0.08048502,
    0.012578019,
    0.0014732959,
    8.608133e-05,
    2.7180899e-05,
    -1.8748025e-06,
    2.3345791e-07,
)
