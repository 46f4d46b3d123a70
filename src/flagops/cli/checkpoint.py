"""The `--model` of the commands that run transformers, which is imported only then."""

from __future__ import annotations

import io
import logging
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from safetensors import SafetensorError

from flagops import families
from flagops.bench import models
from flagops.checks import printable, shortened
from flagops.errors import FileFormatError, UnsupportedError

_NAMED = 8
# From a multimodal checkpoint's weights to those of its text model.
_TEXT_NAMES = {r"^model\.language_model\.": "model.", r"^language_model\.": ""}


def _some(names: Iterable[str]) -> str:
    names = sorted(names)
    more = f" and {len(names) - _NAMED:,} more" if len(names) > _NAMED else ""
    return shortened(", ".join(names[:_NAMED]), 800) + more


@contextmanager
def _load_report() -> Iterator[list[logging.LogRecord]]:
    """Collects transformers' warnings about the weights, and shows none."""
    logger, records = logging.getLogger("transformers.modeling_utils"), list[logging.LogRecord]()
    level, collect = logger.level, records.append
    logger.setLevel(logging.WARNING)
    logger.addFilter(collect)  # type: ignore[arg-type]
    try:
        yield records
    finally:
        logger.removeFilter(collect)  # type: ignore[arg-type]
        logger.setLevel(level)


class Checkpoint:
    """The weights load apart, so that a mistake in the other options is found before that."""

    def __init__(self, name: str) -> None:
        try:
            # First, since it says what to install.
            from flagops.hf.probe.settings import check_config
        except ImportError as error:
            raise UnsupportedError(str(error)) from None
        import transformers

        # Its warnings about long inputs and ignored sampling defaults are wrong here.
        transformers.logging.set_verbosity_error()
        if not sys.stderr.isatty():
            transformers.logging.disable_progress_bar()
        if isinstance(sys.stdout, io.TextIOWrapper):  # a model can say what the locale cannot show
            sys.stdout.reconfigure(errors="replace")
        folder = models.local(name)  # transformers fetches a hub's files as it needs them
        if folder and not (folder / "config.json").is_file():
            raise FileNotFoundError(f"--model: {name} is not a folder with a config.json")
        self._name, self._source = name, str(folder or name)
        self.config, self._text_only = self._load(transformers.AutoConfig), {}
        if f"{self.config.model_type}_text" in families.tested(families.HF):
            whole, self.config = self.config, self.config.get_text_config(decoder=True)
            if quantisation := getattr(whole, "quantization_config", None):
                self.config.quantization_config = quantisation
            self._text_only = {"config": self.config, "key_mapping": _TEXT_NAMES}
        check_config(self.config)
        self.tokenizer = self._load(transformers.AutoTokenizer)

    def model(self, dtype: torch.dtype | None, device: torch.device, fused: bool = False) -> Any:
        """transformers draws at random the weights that it cannot load, and only logs that."""
        import transformers

        # On most CPUs, torch multiplies 16-bit matrices several times slower than float32 ones.
        chosen = dtype or (torch.float32 if device.type == "cpu" and not fused else "auto")
        options = {"dtype": chosen, "output_loading_info": True, "ignore_mismatched_sizes": True}
        with _load_report() as records:
            try:
                model, found = self._load(
                    transformers.AutoModelForCausalLM, **options | self._text_only
                )
            except RuntimeError:  # as when one of the experts that it joins is missing
                report = "\n".join(record.getMessage() for record in records)
                if not (names := re.findall(r"^(\S.*?) +\|.*CONVERSION", report, re.M)):
                    raise
                self._refuse(f"the checkpoint's weights do not add up to {_some(names)}")
        problems = []
        if missing := found["missing_keys"]:
            problems.append(f"the checkpoint lacks {_some(missing)}")
        if other := found["mismatched_keys"]:
            shapes = (f"{name} ({list(got)}, not {list(wanted)})" for name, got, wanted in other)
            problems.append(f"its config asks for other shapes of {_some(shapes)}")
        if problems:
            self._refuse("; ".join(problems))
        if unused := found["unexpected_keys"]:  # such as a vision tower, or an extra head
            note = f"{self._name}: {type(model).__name__} has no use for {_some(unused)}"
            print(f"flagops: {printable(note)}", file=sys.stderr)
        return model.to(device)

    def _refuse(self, problem: str) -> NoReturn:
        raise FileFormatError(printable(f"{self._name}: {problem}")) from None

    def _load(self, kind: Any, **options: Any) -> Any:
        """What transformers raises about a model's files is the user's to mend."""
        try:
            return kind.from_pretrained(self._source, trust_remote_code=False, **options)
        except SafetensorError as error:
            self._refuse(f"the weights are truncated or damaged: {error}")
        except ValueError as error:
            raise FileFormatError(f"{self._name}: {error}") from None
        except ImportError as error:  # such as for a quantised checkpoint
            raise UnsupportedError(f"{self._name}: {error}") from None
