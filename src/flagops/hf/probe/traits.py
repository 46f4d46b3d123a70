"""The probe's calls, and what they show."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flagops.errors import UnsupportedError
from flagops.hf import mixers
from flagops.hf._shadow import Shadow
from flagops.hf.probe import attention, recurrent
from flagops.hf.probe.running import Call, Trial, frequencies, run, undisturbed
from flagops.hf.probe.settings import refuse

_PACKED = ("input_ids", "inputs_embeds", "attention_mask", "position_ids")
_ORDER = (7, 2, 10, 5, 0, 8, 3, 11, 6, 1, 4, 9)  # each token gets another index and neighbour


class Rotation(NamedTuple):
    buffer: str | None  # the path of its frequencies in the decoder; None if it turns nothing
    is_neox: bool = True
    sign: int = 1
    head_size: int = 0  # set only without a buffer


class ModelTraits(NamedTuple):
    kv_heads: Any  # a number, or if layers differ a list with None for those that do not attend
    head_size: Any  # likewise
    windows: list[int | None]  # by layer, like the next three
    rotations: list[Rotation | None]
    reads: list[int | None] | None  # the earlier layer whose keys it attends to
    states: list[Any] | None  # their shapes and dtypes, by name
    recurrent: list[str]  # the paths of those layers in the decoder
    unshiftable: str | None  # what positions do, if that is not only to rotate
    output: type[Any]  # the class of the decoder's result
    width: int  # of its hidden states
    unpacked: frozenset[str]  # its other arguments, which could hold something for each token


@contextmanager
def _probing(model: Any) -> Iterator[None]:
    try:
        with undisturbed(model):
            yield
    except (UnsupportedError, torch.OutOfMemoryError):
        raise
    except Exception as failure:
        kind = type(failure).__name__
        refuse(model.config, f"code that fails with another attention function ({kind}: {failure})")


def _error(actual: Tensor, wanted: Tensor) -> Tensor:
    """For each index of the first axis, as a share of what is wanted there."""
    actual, wanted = actual.flatten(1).float(), wanted.flatten(1).float()
    return (actual - wanted).norm(dim=1) / wanted.norm(dim=1).clamp(min=1e-30)


def _tolerance(run: Trial) -> float:
    """Sums do not round alike in every row of a product."""
    dtypes = {x.dtype for call in run.calls for x in (call.key, call.value)}
    dtypes = dtypes or {run.output.last_hidden_state.dtype}
    return max(1e-3, *(4 * torch.finfo(dtype).eps for dtype in dtypes))


def _by_token(run: Trial) -> Iterator[Tensor]:
    for call in run.calls:
        yield from (x[0].transpose(0, 1) for x in (call.query, call.key, call.value))
    yield run.output.last_hidden_state[0]


def _differ(first: Trial, second: Trial, order: list[int]) -> bool:
    """By the median, since rounding can send a single token to another expert."""
    pairs, tolerance = zip(_by_token(first), _by_token(second), strict=True), _tolerance(first)
    return any(_error(b, a[order]).median() > tolerance for a, b in pairs)


def _turned(heads: Tensor, angles: Tensor, is_neox: bool) -> Tensor:
    """[heads, head_size] by [positions, pairs]."""
    pairs, result = angles.shape[1], heads.repeat(len(angles), 1, 1)
    first, second = (slice(0, pairs), slice(pairs, 2 * pairs))
    if not is_neox:
        first, second = (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2))
    cos, sin = angles.cos()[:, None], angles.sin()[:, None]
    result[..., first] = heads[:, first] * cos - heads[:, second] * sin
    result[..., second] = heads[:, second] * cos + heads[:, first] * sin
    return result


def _closest(
    heads: Tensor, positions: list[int], buffers: dict[str, Tensor]
) -> tuple[Rotation, float]:
    """The rotation that comes closest to `heads`, and its error.

    They are [positions, heads, head_size], of one token. The first position is 0.
    """
    heads, errors = heads.float().cpu(), {}
    times = torch.tensor(positions, dtype=torch.float32, device="cpu")[:, None]
    for name, own in buffers.items():
        if own.ndim == 1 and 0 < 2 * len(own) <= heads.shape[-1]:
            for rotation in (Rotation(name, x, sign) for sign in (1, -1) for x in (True, False)):
                angles = times * own.float().cpu() * rotation.sign
                turned = _turned(heads[0], angles, rotation.is_neox)
                errors[rotation] = float(_error(turned, heads).max())
    errors[Rotation(None, head_size=heads.shape[-1])] = float(
        _error(heads[:1].expand_as(heads), heads).max()
    )
    return min(errors.items(), key=lambda item: item[1])


def _rotations(
    run: Trial, positions: list[int], buffers: dict[str, Tensor]
) -> tuple[list[Rotation], str | None]:
    """The run began with one token at each of these positions."""
    found, problem, tolerance = [], None, _tolerance(run)
    for call in run.calls:
        query, key, value = (x[0, :, : len(positions)].transpose(0, 1) for x in call[1:4])
        rotation, miss = _closest(key, positions, buffers)
        found.append(rotation)
        own = {name: x for name, x in buffers.items() if name == rotation.buffer}
        if _error(value, value[:1].expand_as(value))[1:].median() > tolerance:
            problem = problem or "absolute positions"
        elif miss > tolerance:
            problem = problem or "keys that are not simply rotated by their position"
        elif _closest(query, positions, own)[1] > tolerance:
            problem = problem or "queries that are scaled by their position"
    return found, problem


def probe(decoder: Any, follows_length: bool) -> ModelTraits:
    """With `follows_length`, a far position would change the frequencies of all."""
    config, parameters = decoder.config, inspect.signature(type(decoder).forward).parameters
    if "position_ids" not in parameters:
        refuse(config, "no position_ids: it is recurrent, or counts positions by itself")
    known = recurrent.layers(decoder)
    modules = list(known.values())

    def call(tokens: list[int], positions: list[int] | None, masked: bool = False) -> Trial:
        work = partial(run, decoder, tokens, positions, masked)
        work = partial(mixers.recurring, recurrent.alone, work)
        return mixers.replacing(modules, work)

    with _probing(decoder):
        if problem := recurrent.problem(modules, decoder):
            refuse(config, problem)
        shapes = {x.layer_idx: mixers.shapes(x) for x in modules}
        last = min(config.max_position_embeddings - 1, 7 if follows_length else 1 << 20)
        spread = [0, *(min(x, last) for x in (1, 5, 61)), last // 3, last]
        positions = spread + [min(x, last) for x in range(len(_ORDER) - len(spread))]
        words = decoder.get_input_embeddings().weight.shape[0]
        tokens = [words * x // 29 for x in (*[3] * len(spread), 5, 7, 11, 13, 17, 19)]
        first = call(tokens, positions, masked=True)
        if problem := next(filter(None, attention.problems(first, config, shapes)), None):
            refuse(config, problem)
        second = call([tokens[i] for i in _ORDER], [positions[i] for i in _ORDER])
        if _differ(first, second, list(_ORDER)):
            refuse(config, "layers that mix tokens outside attention, or ignore position_ids")
        buffers = {name: x for name, x in frequencies(decoder).items() if "original_" not in name}
        found, unshiftable = _rotations(first, spread, buffers)
        if unshiftable:
            counted = list(range(len(tokens)))
            if _differ(call(tokens, counted), call(tokens, None), counted):
                refuse(config, "absolute positions that do not count from 0")
    layers = range(config.num_hidden_layers)

    def by_layer(field: Callable[[Call], Any]) -> list[Any]:
        return list(map({x.layer: field(x) for x in first.calls}.get, layers))

    heads: Any = by_layer(lambda x: x.key.shape[1]), by_layer(lambda x: x.key.shape[3])
    if len(set(zip(*heads, strict=True))) == 1:
        heads = heads[0][0], heads[1][0]
    rotations = dict(zip((x.layer for x in first.calls), found, strict=True))
    reads = by_layer(lambda x: None if first.source(x) is x else first.source(x).layer)
    states = [{name: (x, torch.float32) for name, x in shapes.get(i, {}).items()} for i in layers]
    return ModelTraits(
        kv_heads=heads[0],
        head_size=heads[1],
        windows=by_layer(lambda x: x.window),
        rotations=list(map(rotations.get, layers)),
        reads=reads if any(x is not None for x in reads) else None,
        states=states if any(states) else None,
        recurrent=list(known),
        unshiftable=unshiftable,
        output=type(first.output),
        width=first.output.last_hidden_state.shape[-1],
        unpacked=frozenset(parameters.keys() - _PACKED),
    )


def check_head(model: Any, traits: ModelTraits, cache_name: str) -> None:
    """The model must hand its input and cache to its decoder, and need only the hidden states."""
    decoder, cache, calls = model.base_model, object(), []
    ids = torch.zeros(1, 2, dtype=torch.long, device=decoder.device)

    def stand_in(_: Shadow, *args: Any, **kwargs: Any) -> Any:
        calls.append([*args, *kwargs.values()])
        states = ids.new_zeros(1, 2, traits.width, dtype=decoder.dtype)
        return traits.output(last_hidden_state=states)

    with _probing(model):
        shadow = Shadow(decoder, "forward")
        try:
            shadow.install(stand_in)
            type(model).forward(model, input_ids=ids, **{cache_name: cache})
        except Exception:
            if calls:
                raise
        finally:
            shadow.remove()
    passed = [x for call in calls for x in call if x is cache or isinstance(x, Tensor)]
    if sorted(map(id, passed)) != sorted(map(id, (ids, cache))):
        refuse(model.config, "a head that does not simply hand its input and cache to base_model")
