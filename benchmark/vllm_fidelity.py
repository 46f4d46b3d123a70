"""What flagops changes in an eager bfloat16 vLLM engine: replies, and the KL from float32."""

import argparse
import json
import os
from pathlib import Path

import torch

import flagops
from flagops.bench.engine.process import LOCAL_ONLY
from flagops.bench.reports import text
from flagops.bench.results import describe_machine

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOPICS = "rivers bread comets chess glass wolves maps rain jazz bridges sleep".split()
QUESTIONS = [
    form.format(topic)
    for form in ("Tell me about {}.", "Write a short story about {}.")
    for topic in TOPICS
]
MODES = {"stock": [], "default ops": None, "sampling": ["sampling"]}  # what is included
DECODING = {
    "greedy": {"temperature": 0, "repetition_penalty": 1.1},
    "seeded": {"temperature": 0.7, "top_p": 0.9, "repetition_penalty": 1.1, "seed": 0},
}
TOKENS = 64


def engine_log_probabilities(llm, prompt, reply):
    """For each place of the reply, from one pass over the whole text."""
    from vllm import SamplingParams

    (model,), states = llm.apply_model(lambda model: model), []
    with model.register_forward_hook(lambda module, inputs, output: states.append(output)):
        whole = {"prompt_token_ids": prompt + reply[:-1]}
        llm.generate(whole, SamplingParams(max_tokens=1, temperature=0), use_tqdm=False)
    hidden = torch.cat(states)[len(prompt) - 1 : len(prompt) + len(reply) - 1]
    return model.compute_logits(hidden).double().log_softmax(1)


@torch.inference_mode()
def measure():
    os.environ.update(LOCAL_ONLY, VLLM_ENABLE_V1_MULTIPROCESSING="0")
    os.environ.setdefault("VLLM_CPU_KVCACHE_SPACE", "1")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    from huggingface_hub import snapshot_download
    from transformers import AutoModelForCausalLM
    from vllm import LLM, SamplingParams

    folder = snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    exact = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    llm = LLM(
        folder,
        dtype="bfloat16",
        enforce_eager=True,
        max_model_len=256,
        enable_prefix_caching=False,
        distributed_executor_backend="uni",
    )
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]

    def replies(mode, decoding):
        with flagops.enabled(MODES[mode]):
            sampling = SamplingParams(max_tokens=TOKENS, **DECODING[decoding])
            answers = llm.chat(chats, sampling, use_tqdm=False)
        return [(list(x.prompt_token_ids), list(x.outputs[0].token_ids)) for x in answers]

    stock = {decoding: replies("stock", decoding) for decoding in DECODING}
    truths = [
        exact(torch.tensor([prompt + reply[:-1]]), logits_to_keep=len(reply)).logits[0]
        for prompt, reply in stock["greedy"]
    ]
    rows = [("Ops", *(f"Equal {name} replies" for name in DECODING), "KL from float32")]
    for mode, include in MODES.items():
        # Stock runs a second time too, to show that an engine repeats itself.
        equal = [
            sum(a == b for a, b in zip(replies(mode, name), stock[name], strict=True))
            for name in DECODING
        ]
        divergences = []
        with flagops.enabled(include):
            for (prompt, reply), logits in zip(stock["greedy"], truths, strict=True):
                truth = logits.double().log_softmax(1)
                ours = engine_log_probabilities(llm, prompt, reply)
                divergences.append((truth.exp() * (truth - ours)).sum(1))
        mean = torch.cat(divergences).mean()
        rows.append((mode, *(f"{count} of {len(chats)}" for count in equal), f"{mean:.2e}"))
    return {
        "version": 1,
        "model": MODEL,
        "machine": describe_machine(torch.device("cpu")),
        "places": sum(map(len, truths)),
        "calls": {name: op.calls for name, op in flagops.status().items() if op.calls},
        "table": rows,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    record = measure()
    print(text.aligned(record["table"]))
    if options.json:
        options.json.write_text(json.dumps(record, indent=1) + "\n")


if __name__ == "__main__":
    main()
