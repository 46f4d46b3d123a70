"""Triton IR as Python objects, read from its printed form.

The printed form is the one view of constants and attributes that every Triton release offers.
"""

from __future__ import annotations

import math
import re
import urllib.parse
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from flagops.lowering import LoweringError

VIEWS = ("tt.broadcast", "tt.expand_dims", "tt.splat", "tt.trans")  # they only rearrange
NARROW_FLOATS = ("f16", "bf16", "f8E4M3FN", "f8E5M2")
_SPOKEN = {"tt.elementwise_inline_asm": "inline assembly (tl.inline_asm_elementwise)"}


@dataclass(frozen=True)
class Type:
    element: str  # "f32", "i1", "ptr", ...
    shape: tuple[int, ...] = ()  # empty for a scalar
    pointee: str = ""

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(eq=False)
class Value:
    name: str  # unique in the kernel, and a valid C identifier
    type: Type
    op: Op | None = None  # None for the argument of a kernel or block


@dataclass(eq=False)
class Block:
    label: str = ""
    arguments: list[Value] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)


@dataclass(eq=False)
class Op:
    name: str
    operands: list[Value]
    text: str = ""  # the printed operands and attributes
    location: str = ""  # "file:line"
    quoted: str = ""  # its first string: a message, a symbol or assembly
    results: list[Value] = field(default_factory=list)
    blocks: list[Block] = field(default_factory=list)

    @property
    def result(self) -> Value:
        return self.results[0]

    @property
    def keyword(self) -> str:
        """The first word after the name: a predicate, an axis or an atomic's kind."""
        return re.split(r"[\s,]", self.text.strip())[0]

    def integer(self, attribute: str) -> int:
        return int(re.findall(rf"\b{attribute} = (-?\d+)", self.text)[0])

    def constant(self) -> int | None:
        """The integer of a constant, or the one that fills a constant tile."""
        found = self.name == "arith.constant" and re.fullmatch(r" *(?:dense<)?(-?\d+)>?", self.text)
        return int(found[1]) if found else None

    def unsupported(self, detail: str = "") -> LoweringError:
        what = f"{_SPOKEN.get(self.name, self.name)} {detail}".strip()
        return LoweringError(f"{self.location}: the CPU lowering does not support {what}")


def walk(op: Op) -> Iterator[Op]:
    """Every op inside `op`, in program order, each before the ops that it contains."""
    for block in op.blocks:
        for inner in block.ops:
            yield inner
            yield from walk(inner)


_TYPE = re.compile(r"(?:tensor<((?:\d+x)+))?(?:!tt\.ptr<(\w+)[^>]*>|(bf16|[if]\d\w*))")
_NAME = re.compile(r"%[\w.$-]+(?:#\d+)?")
_STATEMENT = re.compile(r'(?:(%[^=]*?) = )?"?([\w.]+)"?(.*)')
_LOCATION = re.compile(r" loc\((#loc\d*)\)$")


def _types(text: str) -> list[Type]:
    return [
        Type("ptr" if pointee else element, tuple(map(int, dims.split("x")[:-1])), pointee)
        for dims, pointee, element in _TYPE.findall(text)
    ]


def _result_types(op: Op, signature: str, count: int) -> list[Type]:
    """Result types, from the text after the last colon, which each op abbreviates its own way."""
    types = _types(signature)
    if not types:
        raise op.unsupported()
    if op.name in ("arith.cmpi", "arith.cmpf"):
        return [Type("i1", types[0].shape)]
    if op.name == "tt.load":
        return [Type(types[0].pointee, types[0].shape)]
    if op.name == "tt.unsplat":
        return [replace(types[0], shape=())]
    if op.name == "tt.addptr":
        return types[:1]
    return types[-1:] * count if op.name == "tt.split" else types[-count:]


class _Parser:
    def __init__(self, text: str) -> None:
        lines = [line.strip() for line in text.splitlines()]
        self.aliases = dict(line.split(" = ", 1) for line in lines if line.startswith("#loc"))
        self.module = [line for line in lines if line and not line.startswith("#")]
        self.lines = iter(self.module)
        self.values: dict[str, Value] = {}
        self.count = 0

    def locate(self, alias: str) -> str:
        """The innermost source line that is not in Triton's own library."""
        text = self.aliases.get(alias, "")
        if place := re.match(r'loc\("([^"]+)":(\d+)', text):
            return "" if "triton/language/" in place[1] else f"{place[1]}:{place[2]}"
        return next(filter(None, map(self.locate, re.findall(r"#loc\d*", text))), "")

    def define(self, name: str, type_: Type, op: Op | None = None) -> Value:
        self.count += 1
        stem = re.sub(r"[^a-zA-Z_]|_\d+", "", name).strip("_") or "v"
        self.values[name] = Value(f"{stem}_{self.count}", type_, op)
        return self.values[name]

    def declared(self, text: str) -> list[Value]:
        pairs = re.findall(rf"(%[\w.$-]+): ({_TYPE.pattern})", text)
        return [self.define(name, _types(type_)[0]) for name, type_, *_ in pairs]

    def kernel(self) -> Op:
        header = next(line for line in self.lines if line.startswith("tt.func public"))
        kernel = Op("tt.func", [])
        self.regions(kernel, self.declared(header))
        return kernel

    def regions(self, op: Op, arguments: list[Value]) -> str:
        """Read blocks into `op` up to its closing brace, and return that line."""
        op.blocks.append(Block(arguments=arguments))
        for line in self.lines:
            if line in ("} else {", "} do {"):
                op.blocks.append(Block())
            elif line.startswith("}"):
                return line
            elif line.startswith("^"):
                if op.blocks[-1].ops:
                    op.blocks.append(Block())
                op.blocks[-1].label = re.findall(r"\w+", line)[0]
                op.blocks[-1].arguments = self.declared(line)
            else:
                op.blocks[-1].ops.append(self.statement(line))
        raise AssertionError("unbalanced braces in Triton IR")

    def call(self, op: Op) -> None:
        """Gives a call its own copy of a function that returns early, or is not to be inlined."""
        symbol = re.findall(r'@(?:"[^"]*"|[\w.$-]+)', op.text)[0]
        start = next(
            i for i, x in enumerate(self.module) if x.startswith("tt.func") and f"{symbol}(" in x
        )
        names = re.findall(r"(%[\w.$-]+): ", self.module[start])
        outer, label = (self.lines, self.values), f"^call{self.count}_"
        self.count += 1
        self.lines = (line.replace("^bb", label) for line in self.module[start + 1 :])
        self.values, op.operands = dict(zip(names, op.operands, strict=True)), []
        self.regions(op, [])
        self.lines, self.values = outer

    def statement(self, line: str) -> Op:
        match = _STATEMENT.match(_LOCATION.sub("", line))
        assert match, line
        targets, name, rest = match.groups()
        text, _, signature = rest.rpartition(" : ") if " : " in rest else (rest, "", "")
        op = Op(name, [], text)
        if string := re.search(r'"([^"]*)"', rest):  # other than ASCII is escaped as \XX
            escaped = string[1].replace("%", "%25").replace("\\\\", "%5C").replace("\\", "%")
            op.quoted = urllib.parse.unquote(escaped)
        unquoted = re.sub(r'"[^"]*"', "", rest)
        bound = re.findall(r"(%[\w.$-]+) = (%[\w.$#-]+)", unquoted)  # a loop's variables
        used = _NAME.findall(re.sub(r'%[\w.$-]+ = |"[^"]*"', "", rest))
        op.operands = [self.values[operand] for operand in used]
        if rest.endswith("{"):
            op.text = rest
            line = self.regions(op, [self.define(new, self.values[old].type) for new, old in bound])
            signature = (rest if name.startswith("scf.") else line).partition("->")[2]
            signature = signature.partition(" : ")[0]  # scf.for ends with its counter's type
        if name == "tt.call":
            self.call(op)
        if place := _LOCATION.search(line):
            op.location = self.locate(place[1])
        if targets:
            first, _, count = targets.partition(":")
            names = [f"{first}#{i}" for i in range(int(count))] if count else targets.split(", ")
            if name == "arith.constant" and not signature:
                signature = "i1"
            types = _result_types(op, signature, len(names))
            op.results = [self.define(n, t, op) for n, t in zip(names, types, strict=True)]
        return op


def parse(text: str) -> Op:
    """The kernel of a printed module, as an op whose first block takes the kernel's arguments."""
    return _Parser(text).kernel()
