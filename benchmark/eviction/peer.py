"""The sweep for kvpress's SnapKV, which needs an older transformers and so another interpreter."""

import json
import os
import subprocess
import sys
from pathlib import Path

import inputs
from settings import BUDGETS, DEPTHS, MODEL, PRESSES, PROMPT_TOKENS, SCORED_TOKENS, TIMED_STEPS

from flagops.evaluate.tasks import is_right


def _ask(python, job, calls):
    """Each call's result for each press and budget, with the fields that start its row."""
    cases = [(policy, budget) for policy in PRESSES for budget in BUDGETS]
    calls = [call | {"cases": [(budget, PRESSES[p]) for p, budget in cases]} for call in calls]
    run = subprocess.run(
        [python, Path(__file__).with_name("kvpress_worker.py")],
        input=json.dumps({"model": MODEL, "job": job, "calls": calls}),
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"HF_HUB_DISABLE_PROGRESS_BARS": "1"},
    )
    if run.returncode:
        sys.exit(f"--kvpress: {python} failed; it needs `pip install kvpress==0.5.5`")
    reply = json.loads(run.stdout.splitlines()[-1])
    heads = [{"policy": p, "budget": b, "versions": reply["versions"]} for p, b in cases]
    return [list(zip(heads, results, strict=True)) for results in reply["results"]]


def _on_text(python, job, tokens):
    ids = inputs.text(PROMPT_TOKENS + tokens + 1)
    return _ask(python, job, [{"ids": ids[:PROMPT_TOKENS], "rest": ids[PROMPT_TOKENS:]}])[0]


def passkey(python):
    task, rows = inputs.passkeys(), []
    calls = [{"ids": sample.prompt, "new_tokens": task.reply_tokens} for sample in task.samples]
    replies = _ask(python, "passkey", calls)
    for depth, sample, reply in zip(DEPTHS, task.samples, replies, strict=True):
        for head, ids in reply:
            answer = inputs.tokenizer().decode(ids)
            verdict = {"answer": answer, "found": is_right(answer, sample.questions[0].answers)}
            rows.append(head | {"depth": depth, "tokens": len(sample.prompt)} | verdict)
    return rows


def perplexity(python):
    return [head | row for head, row in _on_text(python, "perplexity", SCORED_TOKENS)]


def speed(python):
    rates = _on_text(python, "speed", TIMED_STEPS)
    return [head | {"tokens_per_second": rate} | inputs.threads() for head, rate in rates]


MEASURES = {"passkey": passkey, "perplexity": perplexity, "speed": speed}
