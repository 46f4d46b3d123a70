"""A request of the engine's own, whose queries calibrate TriAttention. Nobody gets its reply."""

from __future__ import annotations

import uuid
from typing import Any

from flagops.eviction.policies.triattention import calibration_ids
from flagops.patch import functions
from flagops.vllm import requests
from flagops.vllm.eviction.hooks import Method, place

_NAME = "flagops-calibration-"
_RELOADS = ("reload_weights", "update_weights", "finish_weight_update")


def is_calibration(request_id: str) -> bool:
    return request_id.startswith(_NAME)


def _submit(core: Any, most: int) -> None:
    model, extra = core.vllm_config.model_config, {f"{requests.PREFIX}policy": "none"}
    params = functions.value("vllm.sampling_params:SamplingParams")(
        max_tokens=1, temperature=0, extra_args=extra, skip_reading_prefix_cache=True
    )
    ids = calibration_ids(model.get_vocab_size(), min(most, model.max_model_len - 1))
    request = getattr(*place("own request"))
    core.scheduler.add_request(request(_NAME + uuid.uuid4().hex, ids, params, None))


def start(core: Any, most: int) -> None:
    """Runs it now, in at most so many tokens, and has it follow each change of the weights."""

    def call(original: Method, method: Any, *more: Any, **named: Any) -> Any:
        result = original(method, *more, **named)
        if method in _RELOADS:  # other requests may be running, so it takes its turn
            _submit(core, most)
        return result

    _submit(core, most)
    while core.scheduler.has_requests() or core.batch_queue:
        core.step_fn()
    functions.wrap(core, "collective_rpc", call)
