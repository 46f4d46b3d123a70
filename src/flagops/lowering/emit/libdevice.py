"""CUDA's libdevice by its symbols' names: C for one lane, or the name of a helper on vectors."""

_EXACT = {
    "{0}": "ceil fabs floor ilogb logb nearbyint rint round sqrt trunc",
    "{0}, {1}": "copysign fdim fmod ldexp nextafter remainder scalbn",
    "{0}, {1}, {2}": "fma",
}
_ROUNDED = {  # float32 is computed in float64
    "{0}": "acos acosh asin asinh atan atanh cos cosh erf erfc exp exp10 exp2 expm1 log log10 "
    "log1p log2 sin sinh tan tanh",
    "{0}, {1}": "atan2 hypot pow",
}
_ROUGH = {"{0}": "cbrt j0 j1 lgamma tgamma y0 y1", "{0}, {1}": "jn yn"}  # float64 in long double
_OF_LIBM = {
    name + suffix: f"__builtin_{name}{own}({arguments})"
    for table, widths in ((_EXACT, ("", "f")), (_ROUNDED, ("", "")), (_ROUGH, ("l", "")))
    for arguments, names in table.items()
    for name in names.split()
    for suffix, own in zip(("", "f"), widths, strict=True)
}
# These serve both widths.
_DERIVED = {
    "rsqrt": "1 / __builtin_sqrt({0})",
    "powi": _OF_LIBM["pow"],
    "rcbrt": "1 / __builtin_cbrtl({0})",
    "rhypot": "1 / __builtin_hypotl({0}, {1})",
    "norm3d": "__builtin_hypotl(__builtin_hypotl({0}, {1}), {2})",
    "norm4d": "__builtin_hypotl(__builtin_hypotl({0}, {1}), __builtin_hypotl({2}, {3}))",
    "sinpi": "sin_of_half_turns({0})",
    "cospi": "sin_of_half_turns(0.5L - __builtin_fabs(__builtin_remainder({0}, 2)))",
    "normcdf": "normal_below({0})",
    "normcdfinv": "0 - ROOT_TWO * inverse_erfc(2.0L * {0})",
    "erfinv": "inverse_erf({0})",
    "erfcinv": "inverse_erfc({0})",
    "llrint": "saturated_i64(__builtin_rint({0}))",
    "llround": "saturated_i64(__builtin_round({0}))",
}
_DERIVED |= {f"r{name}": f"1 / {_DERIVED[name]}" for name in ("norm3d", "norm4d")}
_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/"}
_ROUNDINGS = {"rn": "rint", "rz": "trunc", "rd": "floor", "ru": "ceil"}
_INTEGERS = {"int": "i32", "uint": "u32", "ll": "i64", "ull": "u64"}


def _bits(source: str, target: str) -> str:
    return f"(union {{{{ {source} from; {target} to; }}}}){{{{{{0}}}}}}.to"


LANE_BY_LANE = {
    **_OF_LIBM,
    **{name + suffix: code for name, code in _DERIVED.items() for suffix in ("", "f")},
    **{
        f"{w}{name}_rn": f"UNFUSED(UNFUSED({{0}}) {sign} UNFUSED({{1}}))"
        for name, sign in _OPERATORS.items()
        for w in "fd"
    },
    **{"frsqrt_rn": _DERIVED["rsqrt"], "normcdff": "__builtin_erfc({0} / -(f64)ROOT_TWO) / 2"},
    **{f"{w}rcp_rn": "1 / {0}" for w in "fd"},
    **{"dsqrt_rn": _OF_LIBM["sqrt"], "fma_rn": _OF_LIBM["fma"], "fmaf_rn": _OF_LIBM["fmaf"]},
    **{"fdividef": "{0} / {1}", "saturatef": "__builtin_fminf(__builtin_fmaxf({0}, 0), 1)"},
    **{
        f"{test}{w}": f"!!__builtin_{test}({{0}})"
        for test in ("isnan", "isinf", "signbit")
        for w in "fd"
    },
    **dict.fromkeys(("finitef", "isfinited"), "!!__builtin_isfinite({0})"),
    **{
        f"{source}2{name}_{mode}": f"saturated_{type_}(__builtin_{rounding}({{0}}))"
        for source in ("float", "double")
        for name, type_ in _INTEGERS.items()
        for mode, rounding in _ROUNDINGS.items()
    },
    **{
        f"{name}2{target}_rn": f"({target})({type_}){{0}}"
        for name, type_ in _INTEGERS.items()
        for target in ("float", "double")
    },
    "double2float_rn": "(float){0}",
    **dict.fromkeys(("float_as_int", "float_as_uint"), _bits("f32", "i32")),
    **dict.fromkeys(("int_as_float", "uint_as_float"), _bits("i32", "f32")),
    **{"double_as_longlong": _bits("f64", "i64"), "longlong_as_double": _bits("i64", "f64")},
    **dict.fromkeys(("abs", "llabs"), "{0} < 0 ? -{0} : {0}"),
    **{"clz": "{0} ? __builtin_clz({0}) : 32", "clzll": "{0} ? __builtin_clzll({0}) : 64"},
    **{"popc": "__builtin_popcount({0})", "popcll": "__builtin_popcountll({0})"},
    **{"ffs": "__builtin_ffs({0})", "ffsll": "__builtin_ffsll({0})"},
    **{"brev": "reversed_bits({0}) >> 32", "brevll": "reversed_bits({0})"},
    **{"mulhi": "(i64){0} * {1} >> 32", "umulhi": "(u64)(u32){0} * (u32){1} >> 32"},
    "mul64hi": "(__int128){0} * {1} >> 64",
    "umul64hi": "(unsigned __int128)(u64){0} * (u64){1} >> 64",
}

ON_VECTORS = {
    **{f"{name}f": f"{name}_f32" for name in ("exp", "exp2", "log", "log2", "sin", "cos", "erf")},
    **{f"{name}f": f"{name}_f32" for name in ("sqrt", "rsqrt", "floor", "ceil", "tanh")},
    **{"fabsf": "abs_f32", "fsqrt_rn": "sqrt_f32", "fmaf": "fma_f32"},
}

# Triton's own functions, by the names of their float32 helpers.
FLOAT64 = {
    **LANE_BY_LANE,
    "abs": _OF_LIBM["fabs"],
    **{"maxnum": "__builtin_fmax({0}, {1})", "minnum": "__builtin_fmin({0}, {1})"},
    "maximum": "{0} > {1} || {0} != {0} ? {0} : {1}",
    "minimum": "{0} < {1} || {0} != {0} ? {0} : {1}",
}
