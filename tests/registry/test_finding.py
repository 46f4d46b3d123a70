"""A user's file runs the code beside it, or is refused."""

import subprocess
import sys
from contextlib import suppress

import pytest
import torch

import flagops
from flagops import cli, registry
from flagops.errors import ArgumentError, FileFormatError
from flagops.evaluate import contenders

SCALE = "def scale(x):\n    x.mul_({})\n"
ENTRY = "{{family: mine, schema: '(Tensor(a!) x) -> ()', implementation: {0}, reference: {0}, cases: {0}}}"  # noqa: E501


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Makes a folder with an op of its name. All that is registered or imported is taken back."""
    monkeypatch.setattr(sys, "path", list(sys.path))

    def write(op, code, files, entry=None):
        text = f"version: 1\nops:\n  {op}: {entry or ENTRY.format(code)}\n"
        for name, content in {**files, "ops.yaml": text}.items():
            (tmp_path / op / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / op / name).write_text(content)
        return tmp_path / op / "ops.yaml"

    with suppress(InterruptedError), registry.all_or_nothing():
        yield write
        raise InterruptedError
    for name in [name for name in sys.modules if name.startswith("own_")]:
        del sys.modules[name]


def factor(op):
    registry.OPS[op].runner.call(x := torch.ones(1))
    return x.item()


def through(source):
    """Two folders' modules have their own names, and import a neighbour that does not."""
    return lambda n: (f"own_{n}:scale", {f"own_{n}.py": source, "own_k.py": SCALE.format(n)})


LAYOUTS = {
    "module": lambda n: ("own_k:scale", {"own_k.py": SCALE.format(n)}),
    "package": lambda n: ("own_k:scale", {"own_k/__init__.py": SCALE.format(n)}),
    "in a package": lambda n: (
        "own_k.a:scale",
        {"own_k/__init__.py": "", "own_k/a.py": SCALE.format(n)},
    ),
    "in a namespace": lambda n: ("own_k.a:scale", {"own_k/a.py": SCALE.format(n)}),
    "equal files, other data": lambda n: (
        "own_k:scale",
        {"own_k.py": SCALE.format("int(open(__file__ + '.n').read())"), "own_k.py.n": str(n)},
    ),
    "neighbour": through("from own_k import scale"),
    "in a function": through("def scale(x):\n    import own_k\n    own_k.scale(x)"),
    "by name": through("import importlib\nscale = importlib.import_module('own_k').scale"),
    "relative": lambda n: (
        f"own_{n}:scale",
        {
            f"own_{n}/__init__.py": "from .inner import scale",
            f"own_{n}/inner.py": "from own_k import scale",
            "own_k.py": SCALE.format(n),
        },
    ),
}


@pytest.mark.parametrize("used", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_name_that_another_folder_has_is_refused(write, layout, used):
    first, second = write("twice", *LAYOUTS[layout](2)), write("thrice", *LAYOUTS[layout](3))
    flagops.register(first)
    assert not used or factor("twice") == 2
    with pytest.raises(FileFormatError, match=r"module own_k\S* to be .*thrice.*got .*twice"):
        flagops.register(second)
    assert factor("twice") == 2
    assert "thrice" not in registry.OPS and str(second.parent) not in sys.path


@pytest.mark.parametrize(
    "name", ["json", "tabnanny", "time", "hypothesis", "json/own", "wsgiref/own"]
)
def test_a_name_that_python_has_is_refused(write, name):
    with pytest.raises(FileFormatError, match="rename one of them"):
        flagops.register(write("a", f"{name.replace('/', '.')}:scale", {f"{name}.py": SCALE}))


def test_a_name_that_is_taken_later_is_refused_at_the_first_call(write):
    flagops.register(write("twice", *LAYOUTS["module"](2)))
    sys.path.insert(0, str(write("thrice", *LAYOUTS["module"](3)).parent))
    with pytest.raises(FileFormatError, match="module own_k to be"):
        factor("twice")


def test_names_that_do_not_meet_are_fine(write):
    for op, n in (("twice", 2), ("thrice", 3)):
        files = {f"own_k/m{n}.py": "import json\n" + SCALE.format(n), "json/notes.txt": ""}
        flagops.register(write(op, f"own_k.m{n}:scale", files | {"conftest.py": f"n = {n}"}))
        assert factor(op) == n
    files = {"own_4.py": SCALE.format(4), "own_k/m2.py": "unused = True"}
    flagops.register(write("more", "", files, "{extends: twice, implementation: own_4:scale}"))
    registry.OPS["more"].reference(x := torch.ones(1))
    assert (factor("more"), x.item()) == (4, 2)


def test_an_installed_copy_of_the_same_module_will_do(write):
    sys.path.insert(0, str(write("installed", *LAYOUTS["module"](2)).parent))
    flagops.register(write("twice", *LAYOUTS["module"](2)))
    assert factor("twice") == 2


def test_a_file_that_is_taken_back_frees_its_names(write):
    first = write("twice", *LAYOUTS["module"](2))
    (config := first.with_name("config.yaml")).write_text("register: ops.yaml\ninclude: nothing")
    with pytest.raises(FileFormatError, match="nothing"):
        flagops.enable(config=config)
    flagops.register(write("thrice", *LAYOUTS["module"](3)))
    assert factor("thrice") == 3


def test_a_worker_whose_path_differs_does_not_run_other_code(write):
    flagops.register(write("twice", *LAYOUTS["module"](2)))
    other = write("thrice", *LAYOUTS["module"](3)).parent
    with flagops.enabled(include="twice"):
        command = [sys.executable, "-c", "import flagops.vllm.plugin as p; p.load()"]
        worker = subprocess.run(command, cwd=other, capture_output=True, text=True)
    assert worker.returncode and "module own_k to be" in worker.stderr


def test_two_policies_do_not_share_a_neighbour(write):
    source = "from flagops.eviction import Recent\nimport own_k\nclass Mine(Recent): ..."
    files = [
        str(write(op, "a:b", {"policy.py": source, "own_k.py": op}).with_name("policy.py"))
        for op in ("max", "min")
    ]
    with pytest.raises(ArgumentError, match="module own_k to be"):
        contenders.chosen(files, ["50%"], False)


@pytest.mark.parametrize(
    ("field", "old"),
    [
        ("cases", "flagops.kernels.norm_cases:rms_norm"),
        ("reference", "flagops.kernels.norm:rms_norm_ref"),
        ("implementation", "flagops.kernels.norm:rms_norm"),
    ],
)
def test_code_of_ours_that_has_moved_can_be_found(write, capsys, field, old):
    def entry(name):
        return str({"extends": "rms_norm", "implementation": "a:b", field: name})

    with pytest.raises(FileFormatError, match=f"{field}: .*`flagops list --code`") as refusal:
        flagops.register(write("mine", "", {}, entry(old)))
    assert cli.main(["list", "--code", "rms_norm"]) == 0
    (new,) = (x.split()[-1] for x in capsys.readouterr().out.splitlines() if f" {field} " in x)
    assert f"did you mean {new}?" in str(refusal.value)
    flagops.register(write("mine", "", {}, entry(new)))
    assert registry.OPS["mine"].code[field].value is registry.OPS["rms_norm"].code[field].value


def test_an_import_of_a_module_that_has_gone_says_where_to_look(write):
    flagops.register(write("old", "own_k:scale", {"own_k.py": "import flagops.kernels.cases"}))
    with pytest.raises(FileFormatError, match=r"flagops\.authoring"):
        factor("old")
