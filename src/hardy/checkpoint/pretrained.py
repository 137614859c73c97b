"""Reading a file's tensors as `from_pretrained` does. transformers renames and merges many, and peft moves some."""

import copy
import re
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from hardy.checkpoint.stored_tensors import StoredTensor, Weight, read_block
from hardy.fsdp_compat import with_plain_classes
from hardy.state.attributes import is_transformers_model, plain_name, state_of
from hardy.tensors import block_at

_PEFT_WRAPPERS = re.compile(r"\.(base_layer|original_module|modules_to_save\.\w+)(?=\.)")

_Source = tuple[str, str, Weight]
"""The name, the pattern that it has matched, and the value of a tensor that a converter takes."""


def in_models_terms(model: nn.Module, weights: Mapping[str, Weight]) -> dict[str, Weight]:
    """The weights under the names of the first transformers model in this one. The rest keep their own."""
    path, inner = next((pair for pair in model.named_modules() if is_transformers_model(pair[1])), ("", None))
    if inner is None:
        return dict(weights)
    state, prefix = state_of(inner), plain_name(f"{path}.") if path else ""
    bases = {plain_name(name): _PEFT_WRAPPERS.sub("", plain_name(name)) for name in state}
    converted = _convert(inner, weights, dict(zip(bases.values(), state.values(), strict=True)))
    found, used = (
        {prefix + name: converted[base] for name, base in bases.items() if base in converted},
        set(bases.values()),
    )
    return {name: weight for name, weight in converted.items() if name not in used} | found


def _convert(model: Any, weights: Mapping[str, Weight], state: dict[str, Any]) -> dict[str, Weight]:
    if (
        "transformers.conversion_mapping" not in sys.modules
    ):  # Before version 5, a file has the model's names.
        return dict(weights)
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import (
        WeightConverter,
        WeightRenaming,
        dot_natural_key,
        rename_source_key,
    )

    with with_plain_classes(model):
        rules = get_model_conversion_mapping(model)
    renamings, converters = (
        [rule for rule in rules if isinstance(rule, kind)] for kind in (WeightRenaming, WeightConverter)
    )
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    found: dict[str, Weight] = {}
    groups: defaultdict[str, list[_Source]] = defaultdict(list)
    for key in sorted(weights, key=dot_natural_key):  # Experts are stacked in this order.
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, state)
        if name in state and pattern is not None:
            groups[name].append((key, pattern, weights[key]))
        else:
            found[name if name in state else key] = weights[key]
    for name, sources in groups.items():
        run = partial(_run, by_pattern[sources[0][1]], model, name)
        on_meta = [
            (key, pattern, torch.empty(weight.shape, device="meta")) for key, pattern, weight in sources
        ]
        for result, tensor in run(on_meta).items():
            found[result] = StoredTensor(
                tensor.shape, partial(_read_converted, partial(run, sources), result)
            )
    return found


def _run(converter: Any, model: Any, name: str, sources: Sequence[_Source]) -> dict[str, torch.Tensor]:
    converter = copy.deepcopy(converter)  # It collects its inputs.
    for key, pattern, weight in sources:
        converter.add_tensor(
            name, key, pattern, read_block(weight, [0] * len(weight.shape), list(weight.shape))
        )
    results = converter.convert(name, model=model, config=model.config)
    return {result: value[0] if isinstance(value, list) else value for result, value in results.items()}


def _read_converted(run: Any, name: str, offset: list[int], shape: list[int]) -> torch.Tensor:
    return block_at(run()[name], offset, shape)
