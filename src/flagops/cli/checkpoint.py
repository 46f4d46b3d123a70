"""The `--model` of the commands that run transformers, which is imported only then."""

from __future__ import annotations

import sys
from typing import Any

from safetensors import SafetensorError

from flagops.errors import FileFormatError, UnsupportedError
from flagops.files import expanded


class Checkpoint:
    """The weights load apart, so that a mistake in the other options is found before that."""

    def __init__(self, name: str) -> None:
        try:
            from flagops.hf.models import check_config  # first, since it says what to install
        except ImportError as error:
            raise UnsupportedError(str(error)) from None
        import transformers

        # Its warnings about long inputs and ignored sampling defaults are wrong here.
        transformers.logging.set_verbosity_error()
        if not sys.stderr.isatty():
            transformers.logging.disable_progress_bar()
        folder = expanded(name)
        if name.startswith(("/", ".", "~")) and not (folder / "config.json").is_file():
            raise FileNotFoundError(f"--model: {name} is not a folder with a config.json")
        self._name, self._source = name, str(folder) if folder.is_dir() else name
        self.config = self._load(transformers.AutoConfig)
        check_config(self.config)
        self.tokenizer = self._load(transformers.AutoTokenizer)

    def model(self, dtype: Any) -> Any:
        import transformers

        return self._load(transformers.AutoModelForCausalLM, dtype=dtype)

    def _load(self, kind: Any, **options: Any) -> Any:
        """What transformers raises about a model's files is the user's to mend."""
        try:
            return kind.from_pretrained(self._source, trust_remote_code=False, **options)
        except SafetensorError as error:
            problem = f"the weights are truncated or damaged: {error}"
            raise FileFormatError(f"{self._name}: {problem}") from None
        except ValueError as error:
            raise FileFormatError(f"{self._name}: {error}") from None
        except ImportError as error:  # such as for a quantised checkpoint
            raise UnsupportedError(f"{self._name}: {error}") from None
