"""A tiny model in a folder, whose tokens are the words w0 to w79, digits, and a few others."""

from tiny_models import tiny
from tokenizers import Regex, Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

VOCABULARY = [*(f"w{i}" for i in range(80)), *"0123456789", "?", "<end>", "Question", "Answer"]
VOCABULARY += ["What", "key"]


def words(tokens):
    return " ".join(VOCABULARY[token] for token in tokens)


def word_tokenizer():
    backend = Tokenizer(models.WordLevel({x: i for i, x in enumerate(VOCABULARY)}, unk_token="?"))
    backend.pre_tokenizer = pre_tokenizers.Split(Regex(r"w\d+|[A-Za-z]+|\S"), "removed", True)
    template = "w7 {{ messages[0].content }}<end>{% if add_generation_prompt %} w8{% endif %}"
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=template, eos_token="<end>"
    )


def save_word_model(folder):
    word_tokenizer().save_pretrained(folder)
    tiny("llama").save_pretrained(folder)
    return folder
