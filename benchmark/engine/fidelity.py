"""What flagops changes in an eager bfloat16 vLLM engine: replies, and the KL from float32."""

from typing import Any

import torch

import flagops
from flagops.bench import scripts
from flagops.bench.engine import process
from flagops.bench.engine.worker import Engine
from flagops.bench.reports import text

TOPICS = "rivers bread comets chess glass wolves maps rain jazz bridges sleep".split()
FORMS = ("Tell me about {}.", "Write a short story about {}.")
CHATS = [[{"role": "user", "content": form.format(x)}] for form in FORMS for x in TOPICS]
MODES = {"stock": [], "default ops": None, "sampling": ["sampling"]}  # what is included
DECODING = {
    "greedy": {"temperature": 0, "repetition_penalty": 1.1},
    "seeded": {"temperature": 0.7, "top_p": 0.9, "repetition_penalty": 1.1, "seed": 0},
}
TOKENS = 64


def log_probabilities(engine: Engine, prompt: list[int], reply: list[int]) -> torch.Tensor:
    """For each place of the reply, from one pass over the whole text."""
    (model,), states = engine.vllm.apply_model(lambda model: model), []
    with model.register_forward_hook(lambda module, inputs, output: states.append(output)):
        engine.finished([prompt + reply[:-1]], max_tokens=1, temperature=0)
    hidden = torch.cat(states)[len(prompt) - 1 : len(prompt) + len(reply) - 1]
    return model.compute_logits(hidden).double().log_softmax(1)


@torch.inference_mode()
def measure(engine: Engine) -> dict[str, Any]:
    from transformers import AutoModelForCausalLM

    folder, tokenizer = engine.vllm.model_config.model, engine.vllm.get_tokenizer()
    exact = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    asked = tokenizer.apply_chat_template(CHATS, add_generation_prompt=True, tokenize=False)
    prompts = [tokenizer.encode(chat, add_special_tokens=False) for chat in asked]

    def replies(decoding: str) -> list[list[int]]:
        done = engine.finished(prompts, max_tokens=TOKENS, ignore_eos=False, **DECODING[decoding])
        return [list(x.outputs[0].token_ids) for x in done]

    stock = {decoding: replies(decoding) for decoding in DECODING}
    texts = list(zip(prompts, stock["greedy"], strict=True))
    truths = [
        exact(torch.tensor([prompt + reply[:-1]]), logits_to_keep=len(reply)).logits[0]
        for prompt, reply in texts
    ]
    rows = [("Ops", *(f"Equal {name} replies" for name in DECODING), "KL from float32")]
    for mode, include in MODES.items():  # stock runs again, to show that an engine repeats itself
        divergences = []
        with flagops.enabled(include):
            equal = [sum(map(list.__eq__, replies(name), stock[name])) for name in DECODING]
            for (prompt, reply), logits in zip(texts, truths, strict=True):
                truth = logits.double().log_softmax(1)
                ours = log_probabilities(engine, prompt, reply)
                divergences.append((truth.exp() * (truth - ours)).sum(1))
        mean = torch.cat(divergences).mean()
        rows.append((mode, *(f"{count} of {len(CHATS)}" for count in equal), f"{mean:.2e}"))
    calls = {name: op.calls for name, op in flagops.status().items() if op.calls}
    return {"places": sum(map(len, truths)), "calls": calls, "table": rows}


def main() -> None:
    options = scripts.parser(__doc__, scripts.SMALL).parse_args()
    with process.eager(options.model, "--dtype=bfloat16", "--max-model-len=256") as inside:
        figures = inside(measure)
    print(text.aligned(figures["table"]))
    scripts.record(options, **figures)


if __name__ == "__main__":
    main()
