"""The packed order in which a CPU takes a dot's right factor, and the dots that unpack just that.

The factor lies in strips of STRIP columns, each [words, STRIP, PER_WORD].
"""

from __future__ import annotations

from collections import Counter

from flagops.lowering.ir import Op, Value, walk

# How much of a column's depth lies side by side, as the dot instructions of c/packed.h take it.
PER_WORD = {"f32": 1, "f16": 1, "f8E4M3FN": 1, "f8E5M2": 1, "bf16": 2, "i8": 4}
STRIP = 16  # columns
_MARK = " packed"


def _source(value: Value | None, name: str) -> Value | None:
    if value and value.op and value.op.name == name and "allow_reorder" not in value.op.text:
        return value.op.operands[0]
    return None


def _unpacking(factor: Value) -> list[Value]:
    """The tiles from `factor` back to its strips, if those are in this order."""
    per_word, turned = PER_WORD.get(factor.type.element), _source(factor, "tt.reshape")
    split = _source(turned, "tt.trans")
    strips = _source(split, "tt.reshape")
    if not (per_word and turned and turned.op and split and strips and len(factor.type.shape) == 2):
        return []
    depth, count = factor.type.shape[0], factor.type.shape[1] // STRIP
    matches = (
        strips.type.shape == (count, depth * STRIP)
        and split.type.shape == (count, depth // per_word, STRIP, per_word)
        and "1, 3, 0, 2>" in turned.op.text
    )
    return [factor, turned, split, strips] if matches else []


def is_packed(dot: Op) -> bool:
    return dot.text.endswith(_MARK)


def take_as_packed(kernel: Op) -> None:
    """Such a dot gets the strips as its right factor, and the unpacking goes."""
    uses = Counter(operand for op in walk(kernel) for operand in op.operands)
    gone: set[Op | None] = set()
    for op in walk(kernel):
        if op.name == "tt.dot" and op.operands[0].type.element == op.operands[1].type.element:
            tiles = _unpacking(op.operands[1])
            is_wide = op.result.type.element in ("f32", "i32")
            if tiles and is_wide and all(uses[x] == 1 for x in tiles[:-1]):
                op.operands[1], op.text = tiles[-1], op.text + _MARK
                gone.update(tile.op for tile in tiles[:-1])
    for op in (kernel, *walk(kernel)):
        for block in op.blocks:
            block.ops = [own for own in block.ops if own not in gone]
