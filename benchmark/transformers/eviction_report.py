"""What eviction costs a real model in quality: one run of `flagops evaluate`, with its options.

It goes on from the results that its --json holds, and writes a page beside them.
"""

import sys

from flagops import cli
from flagops.bench import scripts
from flagops.eviction import Eviction

BUDGETS = (224, 352, 672, 1184)  # 32 start and 128 recent tokens, and 64 to 1,024 between
PROTECTED, GROUP = 32 + 128, 32  # a group's tokens are evicted together
TOKENS, SAMPLES, SCORED_TOKENS = 2048, 5, 256
TASKS = ("passkey", "late-passkey", "late-prose-passkey", "perplexity")
POLICIES = ["adaptive-rkv", "rkv", "rkv-paper", "h2o", "snapkv"]
POLICIES += [f"eviction_report:snapkv_{x}" for x in ("diversekv", "kvcrush", "prompt_only")]


def _refined(refiner: str, budget: int) -> Eviction:
    """A fixed share: an adaptive split seldom leaves the refiner a place at these budgets."""
    tokens = max((budget - PROTECTED) // GROUP // 4, 1) * GROUP
    return Eviction.preset("snapkv", budget, refined_algorithm=refiner, refined_tokens=tokens)


def snapkv_diversekv(budget: int) -> Eviction:
    return _refined("diversekv", budget)


def snapkv_kvcrush(budget: int) -> Eviction:
    return _refined("kvcrush", budget)


def snapkv_prompt_only(budget: int) -> Eviction:
    """As kvpress does it: the cache grows again after the prompt."""
    return Eviction.preset("snapkv", budget, during_decode=False)


def main() -> int:
    sizes = f"--tokens={TOKENS}", f"--samples={SAMPLES}", f"--scored-tokens={SCORED_TOKENS}"
    sweep = "--task", *TASKS, "--policy", *POLICIES, "--budget", *map(str, BUDGETS)
    return cli.main(["evaluate", f"--model={scripts.SMALL}", *sweep, *sizes, *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
