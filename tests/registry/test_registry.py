import inspect

import pytest
import torch
import yaml

import flagops
from flagops import registry
from flagops.registry.load import load

ENTRY = {
    "family": "example",
    "schema": "(Tensor(a!) x) -> ()",
    "implementation": "math:sin",
    "reference": "math:cos",
    "cases": "math:pi",
}


def text_of(**changes):
    entry = {key: value for key, value in (ENTRY | changes).items() if value is not None}
    return yaml.safe_dump({"version": 1, "ops": {"my_op": entry}})


@pytest.fixture
def path(tmp_path):
    return tmp_path / "ops.yaml"


def test_entry_agrees_with_its_code(op):
    names = [parameter.name for parameter in op.schema.parameters]
    assert list(inspect.signature(op.implementation.value).parameters) == ["target", *names]
    assert list(inspect.signature(op.reference).parameters) == names
    assert list(inspect.signature(getattr(flagops.ops, op.name)).parameters) == names
    assert [a.name for a in getattr(torch.ops.flagops, op.name).default._schema.arguments] == names
    assert op.summary and op.cases.accuracy and op.cases.benchmark and op.cases.ranges
    for target in op.targets:
        assert all(callable(code.value) for code in (target.adapter, target.warm_up) if code)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"family": None}, "family: this field is required"),
        ({"family": "Two words"}, "family: expected a lower-case identifier"),
        ({"refrence": "a:b"}, "unknown key 'refrence'; did you mean 'reference'?"),
        ({"summary": 3}, "summary: expected text, got 3"),
        ({"schema": "(Tensor x"}, "schema: not a torch schema"),
        ({"schema": "(Tensor x) -> ()"}, "schema: an op returns tensors, or writes"),
        ({"tolerance": "tight"}, "tolerance: expected a number of at least 0"),
        ({"tolerance": {"rtl": 0.1}}, "tolerance: unknown key 'rtl'; did you mean 'rtol'"),
        ({"schema": "(Tensor(a!) x) -> Tensor(a!)"}, "schema: an op returns only new tensors"),
        ({"schema": "(Tensor(a!) x, str[] y) -> ()"}, "schema: y has the unsupported type"),
        ({"schema": "(Tensor(a!) x, *, int y) -> ()"}, "schema: keyword-only"),
        ({"schema": "(Tensor(a!) x, int x) -> ()"}, "schema: two arguments have one name"),
        ({"cases": "no_colon"}, "cases: expected module:attribute"),
        ({"dtypes": ["float32", "bflaot16"]}, "dtypes[1]: unknown name 'bflaot16'; did you mean"),
        ({"dtypes": []}, "dtypes: expected at least one dtype"),
        ({"default": {"tpu": True}}, "default: unknown key 'tpu'"),
        ({"default": {"cpu": "maybe"}}, "default: cpu: expected true or false"),
        ({"targets": [{}]}, "targets[0]: expected exactly one of the keys"),
        ({"targets": [{"dispatcher": "a.b"}]}, "targets[0]: dispatcher: expected namespace::op"),
        ({"targets": [{"function": "a:b"}]}, "targets[0]: adapter: this field is required"),
        ({"peers": {"vLLM": 1}}, "peers: vLLM: expected text"),
    ],
)
def test_wrong_entry_names_file_op_and_field(path, changes, message):
    path.write_text(text_of(**changes))
    with pytest.raises(ValueError) as error:
        load(path)
    assert str(error.value).startswith(f"{path}: ops: my_op: {message}")


def test_missing_code_is_reported_on_first_use(path):
    path.write_text(text_of(reference="math:nothing"))
    op = load(path)["my_op"]
    with pytest.raises(ValueError, match=r"ops\.yaml: ops: my_op: reference: cannot load"):
        op.reference()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ops: {}", "version: this field is required"),
        ("version: 2\nops: {}", "version: expected a format version up to 1"),
        ("version: 1\nops:\n  a: {}\n  a: {}", "line 4: .*'a' appears twice"),
        ("version: 1\nops: {My-Op: {}}", "My-Op: expected a lower-case identifier"),
    ],
)
def test_wrong_file(path, text, message):
    path.write_text(text)
    with pytest.raises(ValueError, match=rf"ops\.yaml: .*{message}"):
        load(path)


def test_reads_a_file_saved_on_windows(path):
    text = text_of(dtypes="Float16", default={"GPU": False})
    path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    op = load(path)["my_op"]
    assert (op.dtypes, op.default) == ((torch.float16,), {"cpu"})


def test_select_takes_ops_and_families():
    chosen = {op.name for op in registry.select(" Swap_Blocks, rotary")}
    assert {"swap_blocks", "rotary_shift"} <= chosen and "copy_blocks" not in chosen
    with pytest.raises(ValueError, match="did you mean 'rotary_shift'"):
        registry.select(["rotary_shfit"])
