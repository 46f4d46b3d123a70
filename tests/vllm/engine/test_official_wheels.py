"""The targets of `ops.yaml` against vLLM's GPU wheels, which are read and never run."""

import ast
import functools
import importlib.util
import inspect
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

from flagops import registry
from flagops.patch import dispatcher, functions
from flagops.runtime.schema import parameters_of
from flagops.vllm import graphs, installed, layers
from flagops.vllm.worker import lifecycle

RELEASES = ("0.35.0", "0.36.0")
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "flagops-tests/wheels"
TARGETS = dict.fromkeys((op, target.name) for op in registry.OPS.values() for target in op.targets)


class Release:
    def __init__(self, version):
        pattern = f"vllm-{version}-*.whl"
        if not any(CACHE.glob(pattern)):
            pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps"]
            subprocess.run(
                [*pip, "--only-binary=:all:", f"--dest={CACHE}", f"vllm=={version}"], check=True
            )
        self.wheel = zipfile.ZipFile(next(CACHE.glob(pattern)))
        names = self.wheel.namelist()
        self.sources = {n: self.wheel.read(n).decode() for n in names if n.endswith(".py")}
        self.schema_texts = set()
        for name in names:
            if re.fullmatch(r"vllm/(_moe)?_C\w*\.abi3\.so", name):
                self.schema_texts.update(schema_strings(self.wheel.read(name)))

    def schemas(self, target):
        name = target.partition("::")[2]
        texts = (text for text in self.schema_texts if text.partition("(")[0].strip() == name)
        return [torch._C.parse_schema(text) for text in texts]

    def definition(self, target):
        module, _, path = target.partition(":")
        stem = module.replace(".", "/")
        node = ast.parse(
            self.sources.get(f"{stem}.py") or self.sources.get(f"{stem}/__init__.py", "")
        )
        for part in path.split("."):
            node = next((n for n in node.body if getattr(n, "name", None) == part), None)
            if node is None:
                return None
        return node

    def has(self, target):
        return bool(self.schemas(target) if "::" in target else self.definition(target))


def schema_strings(binary):
    """The C strings that end as the schema of an op that returns nothing."""
    end = 0
    while (end := binary.find(b"()\0", end + 1)) >= 0:
        text = binary[binary.rfind(b"\0", 0, end) + 1 : end + 2]
        if re.fullmatch(rb"\s*\w+\s*\([ -~\s]*\)\s*->\s*\(\)", text):
            yield text.decode()


release = functools.cache(Release)


@pytest.mark.parametrize(("op", "name"), TARGETS, ids=lambda item: getattr(item, "name", item))
def test_target_has_a_known_signature_wherever_it_exists(op, name):
    variants = [target for target in op.targets if target.name == name]
    holders = [version for version in RELEASES if release(version).has(name)]
    is_only_ours = name == "_C_cache_ops::copy_blocks"  # the manual offers it without vLLM
    assert holders or is_in_cpu_build(name) or is_only_ours, f"no release has {name}"
    for version in holders:
        if variants[0].kind == "dispatcher":
            for schema in release(version).schemas(name):
                assert any(dispatcher.accepts(op, v, schema) for v in variants), (version, schema)
        elif variants[0].kind != "hook":  # those run, in tests/vllm/official
            is_layer = variants[0].kind == "layer"
            found = release(version).definition(name + f".{layers.SIGNATURE}" * is_layer).args
            names = [a.arg for a in (*found.posonlyargs, *found.args, *found.kwonlyargs)]
            assert any((layers if is_layer else functions).accepts(v, names) for v in variants), (
                version,
                names,
            )


@pytest.mark.parametrize("version", RELEASES)
def test_objects_have_the_attributes_that_adapters_read(version):
    checked = set()
    for op in registry.OPS.values():
        for target in op.targets:
            if target.adapter and target.kind != "hook" and release(version).has(target.name):
                module = target.name.partition(":")[0].replace(".", "/")
                source = inspect.getsource(target.adapter.value)
                for name in re.findall(r"\bself\.(\w+)", source):
                    assert f"self.{name}" in release(version).sources[f"{module}.py"], target.name
                    checked.add(name)
    assert {"has_weight", "cos_sin_cache"} <= checked


@pytest.mark.parametrize("version", RELEASES)
def test_ops_that_we_define_take_vllms_types(version):
    def types(schema):
        # vLLM marks an int as written, which means nothing.
        return [(p.kind, p.mutated and p.kind != "int") for p in parameters_of(schema)]

    for op, name in TARGETS:
        variants = [target for target in op.targets if target.name == name and target.define]
        for theirs in release(version).schemas(name) if variants else ():
            variant = next(v for v in variants if dispatcher.accepts(op, v, theirs))
            ours = torch.parse_schema("op" + dispatcher.definition(op, variant))
            assert types(ours)[: len(theirs.arguments)] == types(theirs), name
            for mine, its in zip(parameters_of(ours), parameters_of(theirs), strict=False):
                assert mine.optional >= its.optional and mine.has_default >= its.has_default, name


def test_the_warm_ups_find_what_they_read():
    sources = release(RELEASES[-1]).sources
    for path, names in {
        "v1/worker/gpu/model_runner": "kv_caches kv_cache_config",
        "model_executor/layers/attention/mla_attention": (
            "impl kv_cache num_heads head_size v_head_dim kv_lora_rank kv_cache_dtype"
        ),
    }.items():
        for name in names.split():
            assert f"self.{name} = " in sources[f"vllm/{path}.py"], name
    runner = release("0.35.0").sources["vllm/v1/worker/gpu/model_runner.py"]
    assert "self.replayssm_block_copy_tensors = " in runner  # only that release copies them
    dummy_run = release(RELEASES[-1]).definition(
        "vllm.v1.worker.gpu.model_runner:GPUModelRunner._dummy_run"
    )
    assert "skip_eplb" in [argument.arg for argument in dummy_run.args.kwonlyargs]
    assert "static_forward_context" in sources["vllm/config/compilation.py"]
    assert 'getenv("VLLM_BATCH_INVARIANT", "0")' in sources["vllm/envs.py"]


def is_in_cpu_build(name):
    installed.load_extension()
    return bool(
        torch._C._jit_get_schemas_for_operator(name) if "::" in name else functions.find(name)
    )


@pytest.mark.parametrize("version", RELEASES)
def test_ops_that_vllm_calls_are_found_in_its_extension(version):
    """Or else a schema that the reader missed would pass for an op that the release lacks."""
    wrappers = release(version).sources["vllm/_custom_ops.py"]
    called = {"::".join(names) for names in re.findall(r"torch\.ops\.(\w+)\.(\w+)\(", wrappers)}
    wanted = {name for _, name in TARGETS if name in called and "::cpu_" not in name}
    assert "_C::rotary_embedding" in wanted
    assert [name for name in wanted if not release(version).has(name)] == []


@pytest.mark.parametrize("version", RELEASES)
def test_the_hooks_have_their_anchors(version):
    assert release(version).has(f"{lifecycle._BASE}:WorkerBase.compile_or_warm_up_model")
    config = "vllm.config.vllm:VllmConfig"
    assert sum(release(version).has(f"{config}.{name}") for name in graphs.CACHE_KEYS) == 1
    executor = release(version).sources["vllm/v1/executor/abstract.py"]
    assert re.search(r'collective_rpc\(\s*"compile_or_warm_up_model"', executor)


@pytest.mark.parametrize("version", [*RELEASES, "installed"])
def test_vllm_never_probes_for_a_name_that_we_define(version):
    if version == "installed":
        folder = Path(importlib.util.find_spec("vllm").origin).parent
        sources = [path.read_text() for path in folder.rglob("*.py")]
    else:
        sources = release(version).sources.values()
    probe = re.compile(r"""(?:hasattr|getattr)\(\s*([\w.]*ops[\w.]*)\s*,\s*["'](\w+)["']""")
    found = [pair for source in sources for pair in probe.findall(source)]
    probed = {name for holder, name in found if holder != "torch.ops.aiter"}  # AMD's own library
    assert len(probed) > 5  # the pattern does find such checks
    defined = {t.name.partition("::")[2] for op, _ in TARGETS for t in op.targets if t.define}
    assert not probed & defined
