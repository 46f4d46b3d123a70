"""Shapes, results and config files: old ones open, and wrong ones name their file and field."""

import tracemalloc

import pytest
import yaml

import flagops
from flagops import files, registry
from flagops.bench import results
from flagops.bench.engine import prompts
from flagops.bench.ops import shapes
from flagops.errors import FileFormatError
from flagops.evaluate import task_file


def test_a_version_1_shapes_file_opens(data):
    heads = {"heads": 9, "kv_heads": 3, "head_size": 64}
    assert shapes.load(data / "shapes-v1.yaml") == {
        "swap_blocks": {"small": {"tokens": 48, "kv_heads": 3, "head_size": 64}},
        "rotary_embedding": {
            "decode": {"tokens": 5, **heads, "neox": False},
            "tokens=2, heads=9, kv_heads=3, head_size=64": {"tokens": 2, **heads},
        },
    }


def test_a_version_1_results_file_opens_and_is_written_back(report, tmp_path):
    assert [result.speedup for result in report.results[:3]] == pytest.approx([8, 12, 0.5])
    (tmp_path / "again.json").write_text(report.to_json())
    assert results.load(tmp_path / "again.json") == report


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_shapes_read_the_same_from_windows(data, tmp_path, encoding):
    text = (data / "shapes-v1.yaml").read_text().replace("tokens", "Tokens")
    (tmp_path / "s.yaml").write_text(text, encoding, newline="\r\n")
    assert shapes.load(tmp_path / "s.yaml") == shapes.load(data / "shapes-v1.yaml")


@pytest.mark.parametrize("name", registry.OPS)
def test_an_ops_own_shape_can_be_written_in_a_file(name, tmp_path):
    shape = dict(next(iter(registry.OPS[name].cases.benchmark.values())))
    (tmp_path / "s.yaml").write_text(yaml.safe_dump({"shapes": {name: shape | {"label": "a"}}}))
    assert shapes.load(tmp_path / "s.yaml") == {name: {"a": shape}}


@pytest.mark.parametrize(
    "old, new, words",
    [
        ("version: 1", "version: 2", "version: expected a format version up to 1"),
        ("swap_blocks", "swap_block", "did you mean 'swap_blocks'"),
        ("tokens: 48", "token: 48", "swap_blocks[0]: unknown key 'token'"),
        ("tokens: 48,", "", "swap_blocks[0]: tokens: this field is required"),
        ("tokens: 48", "tokens: 0", "tokens: expected a positive size"),
        ("tokens: 48", "tokens: 4.5", "tokens: expected a whole number"),
        ("tokens: 48", "tokens: 48, tokens: 1", "line 4: not valid YAML: 'tokens' appears twice"),
        ("tokens: 48", "tokens: 48, block_size: 0", "swap_blocks[0]: not a valid shape"),
        ("neox: false", "neox: 3", "neox: expected true or false"),
        ("neox: false", "rotary_dim: 128", "rotary_embedding[0]: not a valid shape"),
        ("{tokens: 2", "{label: decode, tokens: 2", "already names another shape"),
        ("      heads", "\theads", "not tabs"),
        ("version: 1", "version:\xa01", "non-breaking spaces"),
        ("{label", "{{label", "not valid YAML"),
    ],
)
def test_a_malformed_shapes_file(data, tmp_path, old, new, words):
    path = tmp_path / "s.yaml"
    path.write_text((data / "shapes-v1.yaml").read_text().replace(old, new))
    with pytest.raises(FileFormatError) as error:
        shapes.load(path)
    assert str(error.value).startswith(f"{path}: ") and words in str(error.value)


@pytest.mark.parametrize(
    "old, new, words",
    [
        ('"version": 1', '"version": 2, "more": 1', "version: expected a format version"),
        ('"version": 1,', "", "version: this field is required"),
        ('"median": 0.001,', '"median": 0,', "results[0]: timings: flagops: expected a positive"),
        ('"median": 0.001,', '"median": NaN,', "expected a positive median"),
        ('"median": 0.001,', '"median": "1 ms",', "median: expected a number"),
        ("false}", 'false, "one_thread": {"spread": 0}}', "one_thread: seconds: this field is"),
        ('"flagops":', '"ours":', "timings: expected an entry for flagops"),
        ('"op": "swap_blocks",', "", "results[0]: op: this field is required"),
        ("\n]}", "", "not valid JSON"),
    ],
)
def test_a_malformed_results_file(flagops_command, data, tmp_path, old, new, words):
    good = data / "results-v1.json"
    (tmp_path / "r.json").write_text(good.read_text().replace(old, new))
    status, output = flagops_command("compare", good, "r.json")
    assert status == 2 and output.startswith("flagops: r.json: ") and words in output


@pytest.mark.parametrize(
    "content, words",
    [
        ("tiles: {swap_blocks: {BLOCK: big}}", "tiles: swap_blocks: BLOCK: expected a whole"),
        ("tiles: {swap_block: {}}", "tiles: unknown key 'swap_block'"),
        ("device: [1]", "device: expected text"),
    ],
)
def test_a_malformed_tuned_config(tmp_path, content, words):
    (tmp_path / "c.yaml").write_text(content)
    with pytest.raises(FileFormatError, match=f"c.yaml: {words}"):
        flagops.enable(config=tmp_path / "c.yaml")
    assert not any(record.patched for record in flagops.status().values())


@pytest.mark.parametrize("mode", [0o600, 0o664, None])
def test_a_file_is_private_while_it_is_written_and_keeps_its_mode(tmp_path, mode):
    (path := tmp_path / ("n" * 255)).touch()
    path.chmod(mode) if mode else None
    wanted = path.stat().st_mode
    if not mode:
        path.unlink()
    with files.replacing(path) as temporary:
        temporary.write_text("secret")
        assert not temporary.stat().st_mode & 0o077 or not temporary.parent.stat().st_mode & 0o077
    assert (path.stat().st_mode, list(tmp_path.iterdir())) == (wanted, [path])


@pytest.mark.parametrize(
    ("name", "line"), [("a.txt", "Why?\n"), ("a.jsonl", '{"a": []}\r\n'), ("a.txt", "\n")]
)
@pytest.mark.parametrize("read", [prompts.read, task_file.read])
def test_too_many_lines_are_refused_in_little_memory(tmp_path, read, name, line):
    (tmp_path / name).write_text(line * (4_000_000 // len(line)))
    tracemalloc.start()
    try:
        with pytest.raises(FileFormatError, match=r"10,000|no lines"):
            read(tmp_path / name)
        assert tracemalloc.get_traced_memory()[1] < 40 << 20  # of which the read asks for 32 MiB
    finally:
        tracemalloc.stop()
