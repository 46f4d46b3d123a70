"""`doctor --model` and the engine agree on what starts."""

import json
import sys
from unittest import mock

import pytest
from tiny_engines import SIZES

from flagops.doctor.model import Model
from flagops.vllm import plugin
from flagops.vllm.linear import plain

QWEN = SIZES | {"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"]}
QWEN |= {"num_experts": 8}
SPARSE = {"model_type": "deepseek_v32", "architectures": ["DeepseekV32ForCausalLM"]}
OWN_CODE = {"model_type": "novel", "auto_map": {"AutoConfig": "novel.Config"}}
REFUSED = {
    "Qwen3MoeForCausalLM cannot start on this CPU: its weights are MXFP8": QWEN
    | {"quantization_config": {"quant_method": "modelopt", "quant_algo": "MXFP8"}},
    "it has sparse attention": SPARSE | {"index_topk": 64},
    "imports absent_package, which is not installed": QWEN | {"architectures": ["Needy"]},
    "model type `novel`": {"model_type": "novel", "architectures": ["NovelForCausalLM"]},
    "trust_remote_code": OWN_CODE,
}


def test_what_the_doctor_says_cannot_start_is_refused_in_the_same_words(forked, tmp_path):
    def said(config, *arguments):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return {x.subject: x for x in Model(str(tmp_path), arguments).examine(True)}

    @forked
    def _():
        from vllm import LLM, ModelRegistry

        plugin.load()
        (tmp_path / "novel.py").write_text("raise SystemExit('remote code ran')")
        (tmp_path / "needy.py").write_text("import absent_package")
        ModelRegistry.register_model("Needy", "needy:Model")
        with mock.patch.object(sys, "path", [*sys.path, str(tmp_path)]):
            for words, config in REFUSED.items():
                start = said(config)["start"]
                assert start.level == "BROKEN" and words in start.text, start
                with pytest.raises(Exception, match=words):
                    LLM(str(tmp_path), skip_tokenizer_init=True)
        assert said(OWN_CODE, "--trust-remote-code")["start"].level == "note"
        with mock.patch.object(plain, "original_is_faster", lambda _: False):
            found = said(QWEN, "--port", "1")
        assert {x.level for x in found.values()} == {"ok"}, found
        assert found["ours"].text == "linear layers, attention, experts"
        assert "attention" in said(QWEN, "--attention-backend", "TRITON_ATTN")["vLLM's"].text
