"""Every file that we read has limits. Past them, the refusal is quick, short and exits with 2."""

import json
import os
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import pytest
import yaml

import flagops
from flagops import files, registry
from flagops.bench.ops import shapes
from flagops.errors import FileFormatError
from flagops.patch.config import choose
from flagops.registry.load import load

COMMANDS = {
    "config": ("tune", "swap_blocks", "--quick", "-o", "{}"),
    "ops": ("list", "--register", "{}"),
    "shapes": ("bench", "--shapes", "{}"),
    "results": ("compare", "{}", "{}"),
    "prompt": ("generate", "--model", "./absent", "--prompt-file", "{}"),
}
MEBIBYTES = {"config": 1, "ops": 1, "shapes": 1, "results": 8, "prompt": 32}
OP = "version: 1\nops:\n  mine: {family: a, implementation: a:b, reference: a:b, cases: a:b, %s}"


@pytest.fixture
def refusal(flagops_command):
    """The message for a path, or for a file with this text."""

    def run(kind, given):
        path = given if isinstance(given, Path) else Path("input")
        if path is not given:
            path.write_text(given)
        start = time.thread_time()  # a busy machine does not count
        status, output = flagops_command(*(word.format(path) for word in COMMANDS[kind]))
        assert time.thread_time() - start < 1
        assert status == 2 and len(output) < 2000 and output.count("\n") == 1
        assert str(path) in output
        return output

    return run


def lines(first, rest, count):
    """`rest` names its own number as #, and that of the line before as @."""
    others = (rest.replace("#", str(n)).replace("@", str(n - 1)) for n in range(1, count))
    return "\n".join([first, *others])


@pytest.mark.parametrize("kind", COMMANDS)
def test_a_huge_file_is_not_read_whole(refusal, kind):
    Path("weights").touch()
    os.truncate("weights", 1 << 33)
    assert f"at most {MEBIBYTES[kind]} MiB" in refusal(kind, Path("weights"))


@pytest.mark.parametrize("kind", ["ops", "shapes", "results", "prompt"])
def test_an_endless_device(refusal, kind):
    assert f"at most {MEBIBYTES[kind]} MiB" in refusal(kind, Path("/dev/zero"))


@pytest.mark.parametrize("endless", [False, True])
def test_a_config_from_a_pipe(tmp_path, endless):
    def feed():
        with suppress(BrokenPipeError), open(pipe, "wb", buffering=0) as stream:
            stream.write(b"verify: true\n")
            while endless:
                stream.write(b"\n" * 4096)

    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=feed, daemon=True).start()
    if endless:
        with pytest.raises(FileFormatError, match="at most 1 MiB"):
            flagops.enable(config=pipe)
    else:
        assert choose(None, None, pipe, False).verify


YAML_EXCESSES = {
    "block nesting": ("- " * 100_000 + "x", "32 levels"),
    "flow nesting": ("[" * 500_000, "nesting"),
    "nested keys": ("? " * 100_000 + "x", "32 levels"),
    "nesting by alias": (lines("a0: &a0 []", "a#: &a# [*a@]", 40), "32 levels"),
    "aliases": (lines("a0: &a0 x", "a#: &a# [*a@, *a@, *a@, *a@]", 30), "50,000 values"),
    "merge keys": (lines("a0: &a0 {x: 1}", "a#: &a# {<<: [*a@, *a@, *a@]}", 15), "50,000 values"),
    "aliased text": (f"- &a {'x' * 9000}\n" + "- *a\n" * 200, "1 MiB, with aliases"),
    "a cycle": ("version: &a [*a]", "holds itself"),
    "a merged cycle": ("&a {<<: *a}", "holds itself"),
    "values": ("[" + "1," * 400_000 + "]", "50,000 values"),
    "a long value": ("version: " + "x" * 10_001, "10,000 characters"),
    "a long number": ("version: 0x" + "f" * 5000, "over 100 characters"),
    "a number in base 60": ("version: 1" + ":1" * 500 + ".5", "over 100 characters"),
}


@pytest.mark.parametrize("kind", ["config", "ops", "shapes"])
@pytest.mark.parametrize("name", YAML_EXCESSES)
def test_yaml_past_a_limit(refusal, kind, name):
    text, words = YAML_EXCESSES[name]
    assert words in refusal(kind, text)


@pytest.mark.parametrize(
    "text, words",
    [
        ("[" * 1_000_000, "32 levels"),
        ('{"a":' * 33 + "1" + "}" * 33, "32 levels"),
        ("[" + "[]," * 2_000_000, "500,000 values"),
        ("[]" * 4_000_000, "not valid JSON"),
        ('{"version": 1' + "0" * 5000 + "}", "100 characters"),
        ('"' + '\\"' * 2_000_000, "not valid JSON"),
    ],
    ids=["lists", "objects", "values", "documents", "number", "open string"],
)
def test_json_past_a_limit(refusal, text, words):
    assert words in refusal("results", text)


def test_files_at_the_limits_are_read_whole(tmp_path):
    path, nested = tmp_path / "f", "[" * 32 + "]" * 32
    for text in (nested, json.dumps(["[" * 10_000, '\\"[' * 40]), str([1] * 49_999)):
        path.write_text(text.ljust(1 << 20))
        assert files.read_yaml(path).value == files.read_json(path).value == json.loads(text)
    path.write_text(f"[{nested}]")
    with pytest.raises(FileFormatError, match="32 levels"):
        files.read_yaml(path)


LONG = "x" * 9000
WORDY = {
    "value": ("config", f"verify: [{LONG}, {LONG}]"),
    "key": ("config", f"? {LONG}\n: 1"),
    "repeated key": ("config", f"? {LONG}\n? {LONG}"),
    "key in a place": ("config", f"tiles:\n  swap_blocks:\n    ? {LONG}\n    : big"),
    "key with a line break": ("config", 'tiles: {swap_blocks: {"a\\nb": big}}'),
    "op": ("config", f"include: {LONG}"),
    "null in a path": ("config", 'register: "a\\0"'),
    "version": ("config", f"version: {LONG}"),
    "tag": ("config", f"verify: !{LONG} 1"),
    "tagged list": ("config", f"verify: !!timestamp [{LONG}]"),
    "tagged value": ("config", f"verify: !!bool {LONG}"),
    "schema": ("ops", OP % f"schema: {LONG}"),
    "nested schema": ("ops", OP % f"schema: '{'(' * 9000}'"),
    "number in a schema": ("ops", OP % f"schema: '(Tensor(a!) x, int y={'9' * 50}) -> ()'"),
    "name": ("ops", f"version: 1\nops:\n  ? {LONG}\n  : {{}}"),
    "format": ("shapes", f"shapes: {{convert_fp8: {{tokens: 1, cache: {LONG}}}}}"),
    "results": ("results", json.dumps({"version": 1, "results": dict.fromkeys(range(9999))})),
    "results key": ("results", json.dumps({LONG * 500: 1})),
}


@pytest.mark.parametrize("name", WORDY)
def test_a_message_quotes_little(refusal, name):
    refusal(*WORDY[name])


@pytest.mark.parametrize(
    "text", [f"register: {LONG}", *(t for k, t in WORDY.values() if k == "config")], ids=len
)
def test_an_exception_quotes_little_too(tmp_path, text):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises((FileFormatError, OSError)) as error:
        flagops.enable(config=tmp_path / "c.yaml")
    assert len(str(error.value)) < 2000


def test_extending_ops_has_limits(refusal):
    first = "version: 1\nops:\n  a0: {extends: moe_sum, implementation: a:b%s}"
    rest = "  a#: {extends: a@, implementation: a:b}"
    assert "500 ops" in refusal("ops", lines(first % "", rest, 2000))
    dtypes = f", dtypes: [{'float32,' * 20_000}]"
    assert "inherit at most 1 MiB" in refusal("ops", lines(first % dtypes, rest, 500))


HEADS = {"tokens": 1, "heads": 2, "kv_heads": 2, "head_size": 64}


@pytest.mark.parametrize(
    "op, shape, words",
    [
        ("paged_attention", {**HEADS, "context": 1, "tokens": 10**9}, "tokens: expected at most"),
        ("attention_mass", {**HEADS, "context": 1, "seqs": 10**9}, "seqs: expected at most"),
        ("copy_blocks", {"tokens": 1, "kv_heads": 1, "head_size": 8, "layers": 10**8}, "layers"),
        ("rotary_embedding", {**HEADS, "head_size": 10**7}, "head_size: expected at most"),
        ("rotary_embedding", {**HEADS, "rotary_dim": 10**7}, "rotary_dim: expected at most"),
        ("rms_norm", {"tokens": 1, "hidden": 10**30}, "hidden: expected at most"),
        ("rms_norm", [{"tokens": 1, "hidden": n + 1} for n in range(1000)], "1,000 shapes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_shapes_are_judged_before_any_is_built(refusal, monkeypatch, op, shape, words):
    monkeypatch.setattr(shapes, "Inputs", None)
    monkeypatch.setattr(shapes, "too_large", lambda *_: pytest.fail("it was built"))
    listed = {"moe_sum": {"tokens": 1, "k": 2, "hidden": 8}, op: shape}
    assert words in refusal("shapes", yaml.safe_dump({"shapes": listed}, sort_keys=False))


def test_merge_keys_work_and_hide_no_repeated_key(tmp_path):
    path = tmp_path / "f"
    path.write_text("a: [[&b {<<: {x: 1, y: 1}, x: 2}]]\nc: {<<: *b, y: 3}")
    assert files.read_yaml(path).value == {"a": [[{"x": 2, "y": 1}]], "c": {"x": 2, "y": 3}}
    path.write_text("<<: {x: 1, x: 2}")
    with pytest.raises(FileFormatError, match="'x' appears twice"):
        files.read_yaml(path)


@pytest.mark.parametrize(
    "emptied, empty",
    [
        ("tiles:\n#  rms_norm: {BLOCK: 1}", "tiles: {}"),
        ("tiles:\n  rms_norm:\n#    BLOCK: 1", "tiles: {rms_norm: {}}"),
        ("exclude:\nregister:", "exclude: []\nregister: []"),
        ("include:\n#  - rms_norm", "{}"),
    ],
)
def test_an_emptied_section_of_a_config(tmp_path, caplog, emptied, empty):
    (tmp_path / "a").write_text(emptied)
    (tmp_path / "b").write_text(empty)
    assert choose(None, None, tmp_path / "a", False) == choose(None, None, tmp_path / "b", False)
    assert ("write [] for no ops" in caplog.text) == emptied.startswith("include")


def test_emptied_sections_of_other_files(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    path = tmp_path / "f"
    path.write_text("version: 1\nops:\n#  mine: {}")
    assert load(path) == {}
    target = '{dispatcher: "a::b", extras: , default: }'
    path.write_text(OP % f"schema: '(Tensor(a!) x) -> ()', default: , peers: , targets: {target}")
    op = load(path)["mine"]
    assert (op.default, op.peers, op.targets[0].extras) == ({"cpu", "cuda"}, {}, {})
    path.write_text("shapes:\n  moe_sum:\n  rms_norm: {tokens: 1, hidden: 8}")
    assert list(shapes.load(path)) == ["rms_norm"]
    path.write_text("version: 1\nops:\n  mine: {extends: moe_sum, implementation: a:b, peers: }")
    with suppress(InterruptedError), registry.all_or_nothing():
        assert flagops.register(path) == ["mine"]
        assert list(registry.OPS["mine"].peers) == ["extended op"]
        raise InterruptedError
