"""Builds the text model of a config.json with transformers, without its weights."""

import json
import re
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import torch
import transformers
from transformers.models.auto import modeling_auto as auto

from ..data.errors import BadInput

# The program reads Python's bare Infinity as a string. transformers' own spelling stays.
_QUOTED_INFINITY = re.compile(r'(?<!"__float__": )"(-?Infinity)"')


@dataclass(frozen=True)
class LibraryModel:
    whole: "transformers.PreTrainedModel"  # which is what runs
    config: "transformers.PretrainedConfig"  # of its text
    parameters: dict[str, torch.Tensor]  # without those of towers for images and sound
    blocks: list[torch.nn.Module]
    is_part: bool  # of a multimodal model

    def groups(self) -> list[list[str]]:
        """The embeddings, each block's parameters, and the rest."""
        of_block = {p: at for at, each in enumerate(self.blocks, 1) for p in each.parameters()}
        of_block |= dict.fromkeys(self.embeddings(), 0)
        groups: list[list[str]] = [[] for _ in range(len(self.blocks) + 2)]
        for name, each in self.parameters.items():
            groups[of_block.get(each, -1)].append(name)
        return groups

    def embeddings(self) -> list[torch.Tensor]:
        """The tables outside the blocks."""
        inside = {each for block in self.blocks for each in block.modules()}
        tables = (each for each in self.whole.modules() if isinstance(each, torch.nn.Embedding))
        return [each.weight for each in tables if each not in inside]

    def head(self) -> torch.Tensor | None:
        return getattr(self.whole.get_output_embeddings(), "weight", None)


def _class_for(config: "transformers.PretrainedConfig") -> "type[transformers.PreTrainedModel]":
    for name in config.architectures or ():
        declared: type[transformers.PreTrainedModel] | None = getattr(transformers, name, None)
        if declared is not None and getattr(declared, "config_class", None) is type(config):
            return declared
    mappings = [
        auto.MODEL_FOR_CAUSAL_LM_MAPPING,
        auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
        auto.MODEL_MAPPING,
    ]
    if not getattr(config, "is_decoder", False):
        mappings.insert(0, auto.MODEL_FOR_MASKED_LM_MAPPING)
    if config.is_encoder_decoder:
        mappings.insert(0, auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING)
    for mapping in mappings:
        if type(config) in mapping:
            return cast("type[transformers.PreTrainedModel]", mapping[type(config)])
    raise BadInput(f"transformers has no model for a {type(config).__name__}")


def _blocks_in(module: torch.nn.Module) -> list[torch.nn.Module]:
    if isinstance(module, torch.nn.ModuleList):
        return list(module)
    return [each for child in module.children() for each in _blocks_in(child)]


def build(settings: Mapping[str, object], dtype: torch.dtype) -> LibraryModel:
    """No code is fetched: a model that transformers lacks is refused."""
    kind = str(settings["model_type"])
    if kind not in transformers.CONFIG_MAPPING:
        raise BadInput(
            f'transformers {transformers.__version__} has no model_type "{kind}"; check the '
            "name, or choose a Python with a later one by TWINSTEP_PYTHON"
        )
    given = {key: each for key, each in settings.items() if key != "quantization_config"}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(_QUOTED_INFINITY.sub(r"\1", json.dumps(given)))
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    text = getattr(config, "text_config", None) or config
    is_part = text is not config
    if is_part and type(text) in auto.MODEL_FOR_CAUSAL_LM_MAPPING:
        config = text
    chosen = _class_for(config)
    config = text if chosen.config_class is type(text) else config
    if chosen.main_input_name != "input_ids" and not is_part:
        raise BadInput(f"{chosen.__name__} reads {chosen.main_input_name}, and not text")
    with torch.device("meta"):
        whole = chosen._from_config(
            config, dtype=dtype, attn_implementation="eager", experts_implementation="eager"
        )
    body = whole if text is config else whole.get_decoder()
    head = whole.get_output_embeddings()
    own = {*body.parameters(), *(() if head is None else head.parameters())}
    parameters = {name: each for name, each in whole.named_parameters() if each in own}
    return LibraryModel(whole.eval().requires_grad_(), text, parameters, _blocks_in(body), is_part)
