"""All that knows vLLM. It imports vLLM only inside functions, so it loads without it."""

import logging

logger = logging.getLogger("vllm.flagops")  # under vLLM's logger, to share its handlers
