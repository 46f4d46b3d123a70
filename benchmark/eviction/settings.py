"""What the sweep covers."""

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BUDGETS = (224, 352, 672, 1184)  # 32 start and 128 recent tokens, and 64 to 1,024 between
DEPTHS = (0.1, 0.3, 0.5, 0.7, 0.9)  # those of a passkey task with five samples
PROMPT_TOKENS = 2048
SCORED_TOKENS = 768
GROUP = 32  # tokens that are evicted together, and so the decode steps between two evictions
TIMED_STEPS = GROUP

TARGET_POLICY, TARGET_BUDGET = "adaptive-rkv", 672
TARGET_PASSKEY_TOKENS = 4000

# Where the question comes after the eviction: the key lies in two kinds of text.
LATE_POLICIES = ("adaptive-rkv", "rkv", "h2o", "snapkv", "rkv-paper", "recent", "random")
LATE_BUDGETS = BUDGETS[1:]
HAYSTACKS = {"filler": "late-passkey", "prose": "late-prose-passkey"}  # and their tasks

# A name is a preset of `Eviction`, and after a plus a refiner.
POLICIES = {
    "adaptive-rkv": "Adaptive R-KV",
    "rkv": "R-KV",
    "rkv-paper": "R-KV (paper)",
    "h2o": "H2O",
    "snapkv": "SnapKV",
    "snapkv+diversekv": "SnapKV + DiverseKV",
    "snapkv+kvcrush": "SnapKV + KVCrush",
    "recent": "Start + recent",
    "random": "Random",
}
FULL, KVPRESS, KVPRESS_LIKE_OURS = "full", "kvpress", "kvpress, window 8"
PRESSES = {KVPRESS: {}, KVPRESS_LIKE_OURS: {"window_size": 8, "kernel_size": 7}}
PROMPT_ONLY = "snapkv, prompt only"  # what kvpress does: the cache grows again after the prompt
LABELS = POLICIES | {
    PROMPT_ONLY: "SnapKV, prompt only",
    KVPRESS: "kvpress SnapKV",
    KVPRESS_LIKE_OURS: "kvpress SnapKV, window 8",
    FULL: "Full cache",
}
PICTURED_BUDGET, PICTURED_DEPTH = 352, 0.5  # the passkey run whose kept tokens are drawn
