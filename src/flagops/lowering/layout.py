"""The packed order in which a CPU takes a dot's right factor, and the dots that unpack just that.

The factor lies in strips of STRIP columns, each [words, STRIP, PER_WORD].
"""

from __future__ import annotations

from flagops.lowering.ir import Op, Value, walk

# How much of a column's depth lies side by side, as the dot instructions of c/packed.h take it.
PER_WORD = {"f32": 1, "f16": 1, "f8E4M3FN": 1, "f8E5M2": 1, "bf16": 2, "i8": 4}
STRIP = 16  # columns
_MARK = " packed"


def source(value: Value | None, name: str) -> Value | None:
    if value and value.op and value.op.name == name and "allow_reorder" not in value.op.text:
        return value.op.operands[0]
    return None


def _strips(factor: Value) -> Value | None:
    """What `factor` was unpacked from, if that is in this order."""
    per_word, turned = PER_WORD.get(factor.type.element), source(factor, "tt.reshape")
    split = source(turned, "tt.trans")
    strips = source(split, "tt.reshape")
    if not (per_word and turned and turned.op and split and strips and len(factor.type.shape) == 2):
        return None
    depth, count = factor.type.shape[0], factor.type.shape[1] // STRIP
    matches = (
        strips.type.shape == (count, depth * STRIP)
        and split.type.shape == (count, depth // per_word, STRIP, per_word)
        and "1, 3, 0, 2>" in turned.op.text
    )
    return strips if matches else None


def _before_widening(factor: Value) -> Value:
    """The e4m3 tile that `factor` stands for, or itself."""
    wide = source(source(factor, "arith.truncf"), "arith.bitcast") or factor
    narrow = source(wide, "arith.extf") if factor.type.element in ("f32", "f16", "bf16") else None
    return (
        narrow
        if narrow and narrow.type.element == "f8E4M3FN" and factor.type.shape[0] > 1
        else factor
    )


def is_packed(dot: Op) -> bool:
    return dot.text.endswith(_MARK)


def take_as_packed(kernel: Op) -> None:
    """Such a dot gets the strips as its right factor."""
    for op in walk(kernel):
        if op.name == "tt.dot" and op.operands[0].type.element == op.operands[1].type.element:
            strips = _strips(_before_widening(op.operands[1]))
            if strips and op.result.type.element in ("f32", "i32"):
                op.operands[1], op.text = strips, op.text + _MARK
