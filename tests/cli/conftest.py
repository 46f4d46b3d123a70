import pytest


@pytest.fixture
def tokenised(monkeypatch):
    """The length of each text that a tokenizer is given."""
    from transformers import PreTrainedTokenizerBase

    lengths, call = [], PreTrainedTokenizerBase.__call__

    def counting(self, text, **options):
        lengths.append(len(text))
        return call(self, text, **options)

    monkeypatch.setattr(PreTrainedTokenizerBase, "__call__", counting)
    return lengths
