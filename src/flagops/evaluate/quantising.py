"""What quantised weights cost: how far a model's predictions move, and the bytes that it reads."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import torch

from flagops import hf
from flagops.evaluate import suite
from flagops.evaluate.contenders import PLAIN, Contender
from flagops.evaluate.prefill import extend
from flagops.evaluate.tasks import Sample, Task
from flagops.hf.fused.decoder import product_bytes

_STEP = 256  # tokens whose logits are held at once


class Comparison:
    """Of an enabled model with its quantised copies, which share its plain weights."""

    def __init__(self, model: Any) -> None:
        self._models = {PLAIN: model}

    def model(self, contender: Contender) -> Any:
        if contender not in self._models:
            plain = self._models[PLAIN]
            own = copy.deepcopy(plain, {id(x): x for x in plain.parameters()})
            hf.enable(own, weights=contender.policy)
            self._models[contender] = own
        return self._models[contender]

    @torch.no_grad()
    def __call__(self, _: Task, sample: Sample, wanted: Sequence[Contender]) -> suite.Outcomes:
        models = {x: self.model(x) for x in (PLAIN, *wanted)}
        caches = {x: hf.PagedCache(model) for x, model in models.items()}
        ids, sums = sample.prompt + sample.continuation, {x: torch.zeros(2) for x in models}
        for start in range(0, len(ids) - 1, _STEP):
            following = ids[start + 1 : start + 1 + _STEP]
            given, exact = ids[start : start + len(following)], None
            skipped = max(len(sample.prompt) - start, 0)
            for x, model in models.items():
                found = extend(model, caches[x], given, len(given)).float().log_softmax(1)
                exact = found if exact is None else exact
                losses = -found[range(len(given)), following]
                distances = (exact.exp() * (exact - found)).sum(1)
                sums[x] += torch.stack([losses, distances])[:, skipped:].sum(1).cpu()
        for x in wanted:
            loss, distance = (sums[x] / (len(sample.continuation) - 1)).tolist()
            figures = {"loss": suite.checked(loss), "kl": max(suite.checked(distance), 0.0)}
            yield x, figures | {"weight_bytes": product_bytes(models[x])}
