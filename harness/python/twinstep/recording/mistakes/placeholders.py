"""Targets are the placeholders that stand for an image, a video or a sound.

https://github.com/NielsRogge/Transformers-Tutorials/issues/511
"""

from collections.abc import Iterator, Sequence

import torch

from ...capture.evidence import Use
from ...trace.findings import Mistake


def placeholder_targets(model: torch.nn.Module, uses: Sequence[Use]) -> Iterator[Mistake]:
    configs = [each.config for each in model.modules() if hasattr(each, "config")]
    for kind in ("image", "video", "audio"):
        names = (f"{kind}_token_id", f"{kind}_token_index")
        tokens = {getattr(config, name, None) for config in configs for name in names} - {None}
        for known in (each.known for each in uses if each.known is not None):
            if any((known.targets == each).any() for each in tokens if isinstance(each, int)):
                message = f"some targets are {kind} placeholders; give those the label -100"
                yield Mistake("placeholder-targets", message)
