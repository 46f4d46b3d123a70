"""Policies score tokens; high scores survive. Importing a file enters its policies, in this order.

Where a docstring says "the reference", it means openvino_contrib's `genai_optimizations`.
"""

from flagops.eviction.policies import (  # noqa: F401, I001
    rkv,
    h2o,
    rkv_paper,
    baselines,
    keys,
    tova,
    expected_attention,
    pyramidkv,
    kvzip,
    triattention,
)
