"""Finds the packages' Triton kernels in their source."""

import ast
import importlib.util
from dataclasses import dataclass
from pathlib import Path
from typing import TypeGuard

PACKAGES = {"liger_kernel": "liger-kernel", "conch": "conch-triton-kernels"}
OTHER_HARDWARE = "liger_kernel.ops.backends._ascend"


@dataclass
class Census:
    """Names are `module.function`."""

    kernels: list[str]
    with_assembly: list[str]
    helpers: list[str]


def _modules():
    for package in PACKAGES:
        spec = importlib.util.find_spec(package)
        assert spec and spec.origin
        root = Path(spec.origin).parent
        for path in sorted(root.rglob("*.py")):
            module = ".".join(path.relative_to(root.parent).with_suffix("").parts)
            if not module.startswith(OTHER_HARDWARE):
                yield module, ast.parse(path.read_text(encoding="utf-8"))


def _is_jitted(node: ast.AST) -> TypeGuard[ast.FunctionDef]:
    return isinstance(node, ast.FunctionDef) and any(
        ast.unparse(decorator).startswith("triton.jit") for decorator in node.decorator_list
    )


def _launched(tree):
    calls = (node.func for node in ast.walk(tree) if isinstance(node, ast.Call))
    return {ast.unparse(callee.value) for callee in calls if isinstance(callee, ast.Subscript)}


def _used(function):
    names = (node for node in ast.walk(function) if isinstance(node, ast.Name | ast.Attribute))
    return set(map(ast.unparse, names)) - {function.name}


def take():
    launched, uses = set(), {}
    for module, tree in _modules():
        imported = {
            alias.asname or alias.name: f"{node.module}.{alias.name}"
            for node in ast.walk(tree)
            if isinstance(node, ast.ImportFrom)
            for alias in node.names
        }
        launched |= {imported.get(name, f"{module}.{name}") for name in _launched(tree)}
        for function in filter(_is_jitted, ast.walk(tree)):
            used = {imported.get(name, f"{module}.{name}") for name in _used(function)}
            uses[f"{module}.{function.name}"] = used

    def has_assembly(name):
        return "inline_asm" in name or any(map(has_assembly, uses.get(name, ())))

    # Whatever no other jitted function uses counts too, lest a launch under an alias be missed.
    helpers = (set().union(*uses.values()) & set(uses)) - launched
    kernels = sorted(set(uses) - helpers)
    with_assembly = list(filter(has_assembly, kernels))
    return Census([k for k in kernels if k not in with_assembly], with_assembly, sorted(helpers))
