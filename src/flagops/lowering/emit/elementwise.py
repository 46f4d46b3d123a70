"""One rule per elementwise IR operation, giving its C expression on scalars or on vectors."""

from __future__ import annotations

import re
import struct
from collections.abc import Callable

import torch

from flagops.lowering.emit import libdevice
from flagops.lowering.emit.forms import byte_size, c_type
from flagops.lowering.ir import NARROW_FLOATS, Op
from flagops.lowering.rewrite import ODD

Rule = Callable[[Op, list[str], bool], str]  # op, operands, whether those are vectors
RULES: dict[str, Rule] = {}

_DTYPES = (torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2)
_TORCH_FLOATS = dict(zip(NARROW_FLOATS, _DTYPES, strict=True))


def constant(op: Op) -> str:
    """The C literal of a constant, or of the one value that fills a constant tile."""
    element = op.result.type.element
    text = re.sub(r"^dense<(.*)>$", r"\1", op.text.strip())
    if text.startswith(("[", '"')):
        raise op.unsupported("with differing elements")
    if element == "i1":
        return "-1" if text == "true" else "0"
    if element in NARROW_FLOATS and not text.startswith("0x"):
        with torch._C._DisableTorchDispatch():  # noqa: SLF001 (torch's only way out of a trace)
            number = torch.tensor(float(text), device="cpu").to(_TORCH_FLOATS[element])
            text = str(number.view(torch.int16 if number.itemsize == 2 else torch.int8).item())
    if element not in ("f32", "f64"):
        suffix = "ull" if element == "i64" else ""
        return text if element == "i32" else f"({c_type(element)}){text}{suffix}"
    if text.startswith("0x"):
        text = str(struct.unpack(">f" if element == "f32" else ">d", bytes.fromhex(text[2:]))[0])
    special = {"inf": "INFINITE", "-inf": "-INFINITE", "nan": '__builtin_nanf("")'}
    return special.get(text, f"{text}f" if element == "f32" else text)


def _rule(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def _typed(name: str, vector: bool) -> str:
    return f"v_{name}" if vector else name


def _source(op: Op) -> str:
    return c_type(op.operands[0].type.element)


def _target(op: Op) -> str:
    return c_type(op.result.type.element)


def _unsigned(op: Op, operands: list[str], vector: bool) -> list[str]:
    return [f"({_typed('u' + _source(op)[1:], vector)}){operand}" for operand in operands]


def _convert(code: str, source: str, target: str, vector: bool) -> str:
    """A numeric conversion. Vectors of narrow integers pass through 32 bits, which is fastest."""
    if not vector:
        return f"({target})({code})"
    if source[1:] in ("8", "16"):
        code, source = f"widen_{source}({code})", "i32"
    if target[1:] in ("8", "16"):
        return f"(v_{target})narrow_i{target[1:]}({_convert(code, source, 'i32', True)})"
    return code if source == target else f"CONVERT({code}, {target})"


def _call(function: str, argument_type: str, operands: list[str], vector: bool) -> str:
    """A helper that exists only for vectors."""
    if vector:
        return f"{function}({', '.join(operands)})"
    return f"{function}({', '.join(f'splat_{argument_type}({x})' for x in operands)})[0]"


def _each_lane(op: Op, template: str, operands: list[str], vector: bool) -> str:
    """A scalar expression. Triton's library gives truth values as 0 or 1 in an int32."""
    if not vector:
        return f"({template.format(*operands)})"
    lane = template.format(*(f"({operand})[lane]" for operand in operands))
    return f"BY_LANE({_target(op)}, ({lane}))"


_OPERATORS = {
    **{f"arith.{name}": "+" for name in ("addi", "addf")},
    **{f"arith.{name}": "-" for name in ("subi", "subf")},
    **{f"arith.{name}": "*" for name in ("muli", "mulf")},
    **dict.fromkeys(("arith.divf", "tt.precise_divf", "tt.approx_divf"), "/"),
    **{"arith.shli": "<<", "arith.shrsi": ">>"},
    **{"arith.andi": "&", "arith.ori": "|", "arith.xori": "^"},
}


@_rule(*_OPERATORS)
def _operator(op: Op, operands: list[str], vector: bool) -> str:
    operator = _OPERATORS[op.name]
    if op.result.type.element == "i1":
        operator = {"+": "^", "-": "^", "*": "&"}.get(operator, operator)
    return f" {operator} ".join(operands)


@_rule("arith.shrui")
def _logical_shift(op: Op, operands: list[str], vector: bool) -> str:
    return f"({_typed(_target(op), vector)})({' >> '.join(_unsigned(op, operands, vector))})"


@_rule("arith.divsi", "arith.remsi", "arith.divui", "arith.remui")
def _divide(op: Op, operands: list[str], vector: bool) -> str:
    """A CPU traps on `x / 0`, as in masked-off lanes, and on `INT_MIN / -1`. A GPU does not."""
    (a, b), source, signed = operands, _source(op), op.name.endswith("si")
    divisor = op.operands[1].op
    is_safe = divisor and divisor.constant() not in (None, 0, -1)
    if not is_safe:
        one = f"splat_{source}(1)" if vector else "1"
        negates = _compare(b, "eq", "-1", source, vector)
        if signed and "div" in op.name:
            a = f"({_select(op, [negates, f'-{a}', a], vector)})"
        traps = _compare(b, "eq", "0", source, vector) + (f" | {negates}" if signed else "")
        b = f"({_select(op, [f'({traps})', one, b], vector)})"
    if not signed:
        a, b = _unsigned(op, [a, b], vector)
    return f"({_typed(_target(op), vector)})({a} {'/' if 'div' in op.name else '%'} {b})"


@_rule("tt.mulhiui")
def _multiply_high(op: Op, operands: list[str], vector: bool) -> str:
    if _source(op) != "i32":
        return _each_lane(op, libdevice.LANE_BY_LANE["umul64hi"], operands, vector)
    a, b = (_convert(x, "u32", "u64", vector) for x in _unsigned(op, operands, vector))
    return _convert(f"{a} * {b} >> 32", "u64", "i32", vector)


@_rule("arith.negf")
def _negate(op: Op, operands: list[str], vector: bool) -> str:
    return f"-{operands[0]}"


_RELATIONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_OPPOSITES = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt"}


def _compare(a: str, relation: str, b: str, source: str, vector: bool) -> str:
    test = f"{a} {_RELATIONS[relation]} {b}"
    return _convert(f"({test})", f"i{source[1:]}", "i32", True) if vector else f"-({test})"


@_rule("arith.cmpi")
def _compare_integers(op: Op, operands: list[str], vector: bool) -> str:
    a, b = _unsigned(op, operands, vector) if op.keyword.startswith("u") else operands
    return _compare(a, op.keyword[-2:], b, _source(op), vector)


@_rule("arith.cmpf")
def _compare_floats(op: Op, operands: list[str], vector: bool) -> str:
    def holds(relation: str, a: str = operands[0], b: str = operands[1]) -> str:
        return _compare(a, relation, b, _source(op), vector)

    if op.keyword in ("ord", "uno"):
        either_nan = " | ".join(holds("ne", x, x) for x in operands)
        return either_nan if op.keyword == "uno" else f"~({either_nan})"
    if op.keyword in ("one", "ueq"):
        return f"{'~' if op.keyword == 'ueq' else ''}({holds('lt')} | {holds('gt')})"
    if op.keyword[0] == "u" and op.keyword != "une":
        return f"~({holds(_OPPOSITES[op.keyword[1:]])})"
    return holds(op.keyword[1:])


@_rule("arith.select")
def _select(op: Op, operands: list[str], vector: bool) -> str:
    mask, yes, no = operands
    return f"select_{_target(op)}({mask}, {yes}, {no})" if vector else f"{mask} ? {yes} : {no}"


@_rule("arith.maxsi", "arith.minsi", "arith.maxui", "arith.minui")
def _integer_extreme(op: Op, operands: list[str], vector: bool) -> str:
    if vector and op.name.endswith("si") and _source(op) == "i32":
        return f"{'larger' if 'max' in op.name else 'smaller'}_i32({', '.join(operands)})"
    a, b = _unsigned(op, operands, vector) if op.name.endswith("ui") else operands
    first = _compare(a, "gt" if "max" in op.name else "lt", b, _source(op), vector)
    return _select(op, [first, *operands], vector)


@_rule("math.absi")
def _integer_magnitude(op: Op, operands: list[str], vector: bool) -> str:
    (x,) = operands
    return _select(op, [_compare(x, "lt", "0", _source(op), vector), f"-{x}", x], vector)


_FUNCTIONS = {
    **{f"math.{name}": name for name in ("exp", "exp2", "log", "log2", "sin", "cos", "erf")},
    **{f"math.{name}": name for name in ("sqrt", "rsqrt", "floor", "ceil")},
    **{f"arith.{name}f": name for name in ("maxnum", "minnum", "maximum", "minimum")},
    **{"math.absf": "abs", "math.fma": "fma", "tt.precise_sqrt": "sqrt"},
}


@_rule(*_FUNCTIONS)
def _function(op: Op, operands: list[str], vector: bool) -> str:
    name = "odd_fma" if op.text.endswith(ODD) else _FUNCTIONS[op.name]
    if _source(op) != "f32":
        return _each_lane(op, libdevice.FLOAT64[name], operands, vector)
    return _call(f"{name}_f32", "f32", operands, vector)


@_rule("arith.remf")
def _remainder(op: Op, operands: list[str], vector: bool) -> str:
    return _each_lane(op, libdevice.LANE_BY_LANE["fmod"], operands, vector)


@_rule("tt.extern_elementwise")
def _library_function(op: Op, operands: list[str], vector: bool) -> str:
    symbol = re.findall(r'symbol = "([^"]*)"', op.text)[0]
    name = symbol.removeprefix("__nv_").removeprefix("fast_")
    if name in libdevice.ON_VECTORS:
        return _call(libdevice.ON_VECTORS[name], "f32", operands, vector)
    if name not in libdevice.LANE_BY_LANE:
        raise op.unsupported(f"(the libdevice function {symbol})")
    return _each_lane(op, libdevice.LANE_BY_LANE[name], operands, vector)


@_rule("tt.clampf")
def _clamp(op: Op, operands: list[str], vector: bool) -> str:
    if _source(op) != "f32":
        held = "__builtin_fmin(__builtin_fmax({0}, {1}), {2})"
        passes = "{0} != {0} ? {0} : " if "propagateNan = all" in op.text else ""
        return _each_lane(op, passes + held, operands, vector)
    x, low, high = operands
    # These give their second operand if either is NaN, and Triton's bounds never are.
    order = -1 if "propagateNan = all" in op.text else 1
    raised = _call("larger", "f32", [x, low][::order], vector)
    return _call("smaller", "f32", [raised, high][::order], vector)


@_rule("arith.extf", "arith.truncf")
def _change_float(op: Op, operands: list[str], vector: bool) -> str:
    source, target = op.operands[0].type.element, op.result.type.element
    if source in NARROW_FLOATS:
        return _call(f"from_{source}", _source(op), operands, vector)
    if op.name == "arith.truncf" and "rtz" in op.text:
        return _call(f"toward_zero_{target}", source, operands, vector)
    if op.text.endswith(ODD):
        return _call("odd_f32", source, operands, vector)
    if target in NARROW_FLOATS:
        return _call(f"to_{target}", "f32", operands, vector)
    return _convert(operands[0], source, target, vector)


@_rule("arith.extsi", "arith.sitofp", "arith.fptosi", "arith.trunci")
def _signed_cast(op: Op, operands: list[str], vector: bool) -> str:
    if op.result.type.element == "i1":
        return f"-({_convert(operands[0], _source(op), 'i32', vector)} & 1)"
    return _convert(operands[0], _source(op), _target(op), vector)


@_rule("arith.extui", "arith.uitofp")
def _from_unsigned(op: Op, operands: list[str], vector: bool) -> str:
    if op.operands[0].type.element == "i1":
        return _convert(f"({operands[0]} & 1)", "i32", _target(op), vector)
    return _convert(_unsigned(op, operands, vector)[0], "u" + _source(op)[1:], _target(op), vector)


@_rule("arith.fptoui")
def _to_unsigned(op: Op, operands: list[str], vector: bool) -> str:
    unsigned = _convert(operands[0], _source(op), "u" + _target(op)[1:], vector)
    return f"({_typed(_target(op), vector)}){unsigned}"


@_rule("tt.bitcast", "arith.bitcast", "tt.int_to_ptr", "tt.ptr_to_int")
def _reinterpret(op: Op, operands: list[str], vector: bool) -> str:
    if vector:
        return f"(v_{_target(op)}){operands[0]}"
    return f"(union {{ {_source(op)} from; {_target(op)} to; }}){{{operands[0]}}}.to"


@_rule("tt.addptr")
def _offset_pointer(op: Op, operands: list[str], vector: bool) -> str:
    offset = _convert(operands[1], c_type(op.operands[1].type.element), "i64", vector)
    return f"{operands[0]} + {offset} * {byte_size(op.result.type.pointee)}"
