"""The names that a release's user docs show are there today. Records are never edited.

Each surface-VERSION.txt is the output of tools/record_surface.py for that release.
"""

import ast
import inspect
import runpy
import tomllib
from pathlib import Path

import pytest
import torch

import flagops
from flagops.lowering import build

ROOT = Path(__file__).parents[2]
TOOL = runpy.run_path(str(ROOT / "tools" / "record_surface.py"))
RECORDS = sorted(Path(__file__).parent.glob("surface-*.txt"))


def read(record, *kinds):
    lines = (line.partition(": ") for line in record.read_text(encoding="utf-8").splitlines())
    items = {key: value for key, _, value in lines if key.split()[0] in kinds}
    assert items
    return items


def same_calls(old, new):
    """Every call that fits the old signature binds as it did. `_1` is any name in that place."""
    old, new = (
        inspect.signature(eval(f"lambda {text[1:-1]}: 0")).parameters for text in (old, new)
    )
    by_kind = {p.kind: p for p in new.values()}
    unnamed = dict(zip(old, new, strict=False))
    named = [(unnamed.get(name) if name[0] == "_" else name, p) for name, p in old.items()]
    for place, (name, was) in enumerate(named):
        if was.kind in (was.VAR_POSITIONAL, was.VAR_KEYWORD):
            if was.kind not in by_kind:
                return False
            continue
        now = new.get(name)
        if now is None or now.kind not in (was.kind, was.POSITIONAL_OR_KEYWORD):
            return False
        if was.kind != was.KEYWORD_ONLY and list(new).index(name) != place:
            return False
        if was.default not in (was.empty, now.default):
            return False
    added = (p for name, p in new.items() if name not in dict(named))
    return all(
        p.default is not p.empty or p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in added
    )


def same_schema(old, new):
    old, new = (torch._C.parse_schema(text) for text in (old, new))
    written = [[a.name for a in schema.arguments if a.is_write] for schema in (old, new)]
    return new.is_backward_compatible_with(old) and written[0] == written[1][: len(written[0])]


def same_flag(old, new):
    old, new = (ast.literal_eval(text) for text in (old, new))
    was, now = (set(facts.pop("choices", ())) for facts in (old, new))
    stricter = new.pop("required", False) > old.pop("required", False)
    return old == new and not stricter and (not now or set() < was <= now)


RULES = {
    "call": same_calls,
    "shape": same_calls,
    "schema": same_schema,
    "flag": same_flag,
    "error": lambda old, new: set(old.split()) <= set(new.split()),
}


def broken(promised, today):
    return "\n".join(
        f"{key}: was {old!r}, is {today.get(key, 'gone')!r}"
        for key, old in promised.items()
        if key not in today or not RULES.get(key.split()[0], str.__eq__)(old, today[key])
    )


@pytest.fixture(params=RECORDS, ids=lambda path: path.stem)
def record(request):
    return request.param


@pytest.fixture(scope="module")
def settings():
    return TOOL["settings"]()


def test_the_first_release_is_on_record():
    assert "surface-0.1.0.txt" in [path.name for path in RECORDS]


def test_names_and_signatures(record):
    promised, today = read(record, "name", "call", "error"), {}
    for key in promised:
        if key not in today:  # a class brings its members
            try:
                today.update(TOOL["describe"](key.split()[1]))
            except (ImportError, AttributeError):
                continue
    today |= {f"name {key.split()[1]}": "" for key in today}
    assert not (breaks := broken(promised, today)), breaks


@pytest.mark.parametrize("kind", ["schema", "shape", "family", "flag", "key"])
def test_settings(record, settings, kind):
    assert not (breaks := broken(read(record, kind), settings)), breaks


def test_no_command_needs_a_new_argument(record, settings):
    promised = read(record, "flag")
    commands = {key.rpartition(" ")[0] for key in promised}
    added = (key for key in settings.keys() - promised.keys() if key.rpartition(" ")[0] in commands)
    assert [key for key in added if "'required'" in settings[key]] == []


def test_the_version_has_one_source():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    assert "version" not in project["project"]
    source = (ROOT / project["tool"]["hatch"]["version"]["path"]).read_text(encoding="utf-8")
    assert f'__version__ = "{flagops.__version__}"' in source


def test_flagops_enable_reaches_the_plugin(monkeypatch):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    plugin = project["entry-points"]["vllm.general_plugins"]["flagops"]
    flagops.disable()
    try:
        with monkeypatch.context() as patch:
            patch.setenv("FLAGOPS_ENABLE", "swap_blocks")
            TOOL["resolve"](plugin.replace(":", "."))()
        assert [name for name, op in flagops.status().items() if op.patched] == ["swap_blocks"]
    finally:
        flagops.disable()


def test_the_compiler_and_cache_variables(monkeypatch, tmp_path):
    directory, command = (inspect.unwrap(f) for f in (build.cache_directory, build._command))
    monkeypatch.delenv("FLAGOPS_CACHE_DIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert directory() == tmp_path / "flagops"
    monkeypatch.setenv("FLAGOPS_CACHE_DIR", str(tmp_path / "mine"))
    assert directory() == tmp_path / "mine"
    monkeypatch.setenv("CC", "env cc")
    monkeypatch.setenv("FLAGOPS_CFLAGS", "-DMINE")
    program, *words = command()
    assert (Path(program).name, words[0]) == ("env", "cc") and "-DMINE" in words


@pytest.mark.parametrize(
    "kind, old, new, passes",
    [
        ("call", "(a, b=1)", "(a=0, b=1, c=2, *, d=3)", True),
        ("call", "(a, *, b=1)", "(a, c=2, b=1)", True),
        ("call", "(a, b=1)", "(a, c=2, b=1)", False),
        ("call", "(a, b=...)", "(a, b)", False),
        ("call", "(_0, b=...)", "(any, b=...)", True),
        ("call", "(_0, b=...)", "(b=...)", False),
        ("call", "(a, b=1)", "(a, *, b=1)", False),
        ("call", "(a)", "(b)", False),
        ("call", "(a)", "(a, b)", False),
        ("call", "(a, **options)", "(a)", False),
        ("schema", "f(Tensor(a!) x) -> ()", "f(Tensor(a!) x, int n=1) -> ()", True),
        ("schema", "f(Tensor(a!) x) -> ()", "f(Tensor(a!) x, int n) -> ()", False),
        ("schema", "f(Tensor x) -> ()", "f(Tensor(a!) x) -> ()", False),
        ("schema", "f(int n=1) -> ()", "f(int n=2) -> ()", False),
        ("flag", "{'choices': ['a'], 'required': True}", "{'choices': ['a', 'b']}", True),
        ("flag", "{'choices': ['a', 'b']}", "{'choices': ['a']}", False),
        ("flag", "{}", "{'choices': ['a']}", False),
        ("flag", "{}", "{'required': True}", False),
        ("flag", "{'nargs': 0}", "{}", False),
        ("error", "RuntimeError", "ValueError", False),
    ],
)
def test_the_rules_pass_additions_and_nothing_else(kind, old, new, passes):
    assert RULES[kind](old, new) == passes
