"""The recorder as a callback of transformers' Trainer."""

import os
from typing import Any

from transformers import TrainerCallback

from .recorder import Recorder


class RecorderCallback(TrainerCallback):  # type: ignore[misc]
    """Records a Trainer's first steps into `folder`. The options are `Recorder`'s."""

    def __init__(self, folder: str | os.PathLike[str], **options: Any) -> None:
        self._folder, self._options = folder, options
        self._recorder: Recorder | None = None

    def on_train_begin(self, *_: Any, model: Any, optimizer: Any, **__: Any) -> None:
        self._recorder = Recorder(model, optimizer, self._folder, **self._options)

    def on_train_end(self, *_: Any, **__: Any) -> None:
        if self._recorder is not None and not self._recorder.error:  # which it has warned of
            self._recorder.close()
