import pytest

import flagops
from flagops import errors, kv
from flagops.bench import results


@pytest.mark.parametrize(
    ("name", "base"),
    [
        ("ArgumentError", ValueError),
        ("UnsupportedError", NotImplementedError),
        ("KernelError", RuntimeError),
        ("FileFormatError", ValueError),
        ("CacheFullError", RuntimeError),
    ],
)
def test_each_error_keeps_its_built_in_base(name, base):
    error = getattr(flagops.errors, name)
    assert issubclass(error, base) and issubclass(error, errors.FlagopsError)
    assert kv.CacheFullError is errors.CacheFullError


@pytest.mark.parametrize("kind", [errors.FileFormatError, errors.KernelError, OSError, ValueError])
def test_the_command_line_hides_only_the_traceback_of_a_refusal(kind, flagops_command, monkeypatch):
    def load(_):
        raise kind("the cause")

    monkeypatch.setattr(results, "load", load)
    if kind is ValueError:
        with pytest.raises(ValueError, match="the cause"):
            flagops_command("compare", "a", "b")
    else:
        assert flagops_command("compare", "a", "b") == (2, "flagops: the cause\n")
