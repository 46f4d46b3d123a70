"""Two engines behind one front end. The official wheel wants a NUMA node for each."""

import asyncio
import sys

import pytest
from evicting_engine import SETTINGS, SIZES, asking, prompt
from local_vllm import PATIENCE, running
from tiny_engines import random_model

import flagops


async def serve(folder):
    from vllm import AsyncEngineArgs
    from vllm.exceptions import VLLMValidationError
    from vllm.v1.engine.async_llm import AsyncLLM

    settings = SETTINGS | {"num_gpu_blocks_override": 9, "data_parallel_size": 2}
    llm = AsyncLLM.from_engine_args(AsyncEngineArgs(model=folder, **settings))

    async def length_of_reply(length, params):
        results = llm.generate({"prompt_token_ids": prompt(length)}, params, str(length))
        return len([result async for result in results][-1].outputs[0].token_ids)

    try:
        with pytest.raises(VLLMValidationError, match="the 256 tokens of the pool"):
            await length_of_reply(300, asking(4))
        assert await length_of_reply(250, asking(None, {"policy": "none"}, logprobs=None)) == 7
    finally:
        llm.shutdown()


def test_a_request_must_fit_one_engines_pool(tmp_path):
    random_model("qwen3", **SIZES).save_pretrained(tmp_path)
    variables = {"PYTHONPATH": ":".join(sys.path), "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    with running([sys.executable, __file__, tmp_path], tmp_path / "log", **variables) as process:
        assert process.wait(PATIENCE) == 0


if __name__ == "__main__":
    flagops.enable([], eviction={"policy": "recent", "budget": 128})
    asyncio.run(serve(sys.argv[1]))
