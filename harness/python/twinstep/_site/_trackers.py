"""Keeps a checked script from starting a run in an experiment tracker.

Like sitecustomize.py, it must run on any Python 3.
"""

import functools
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType

# A script's own arguments win over its environment, so these are forced too.
_FORCED_ARGUMENTS: "dict[str, dict[str, Mapping[str, object]]]" = {
    "wandb": {"init": {"mode": "disabled"}},
    "swanlab": {"init": {"mode": "disabled"}},
    "neptune": {"Run": {"mode": "debug", "with_id": None}},
    "comet_ml": {
        "start": {"online": False, "mode": "create"},
        "Experiment": {"disabled": True},
        "ExistingExperiment": {"disabled": True},
    },
    "trackio": {
        "init": dict.fromkeys(("space_id", "server_url", "dataset_id", "bucket_id", "webhook_url"))
    },
}
# These name a remote run or server.
_REMOVED_VARIABLES = (
    *("MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_ID", "TRACKIO_SPACE_ID", "TRACKIO_SERVER_URL"),
    *("TRACKIO_DATASET_ID", "TRACKIO_BUCKET_ID", "TRACKIO_WEBHOOK_URL"),
)


def _force(owner: object, name: str, forced: "Mapping[str, object]") -> None:
    import inspect  # slow, and most scripts have no tracker

    original = getattr(owner, name, None)
    if isinstance(original, type):
        _force(original, "__init__", forced)
    elif original is not None:
        signature = inspect.signature(original)
        takes_any = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())

        @functools.wraps(original)
        def call(*arguments: object, **keywords: object) -> object:
            by_position = list(signature.bind_partial(*arguments).arguments)
            given = list(arguments)
            for key, value in forced.items():
                if key in by_position:
                    given[by_position.index(key)] = value
                elif takes_any or key in signature.parameters:
                    keywords[key] = value
            return original(*given, **keywords)

        setattr(owner, name, call)


def _force_arguments(module: ModuleType) -> None:
    for name, forced in _FORCED_ARGUMENTS[module.__name__].items():
        _force(module, name, forced)


def take_offline(scratch: Path, insist: bool) -> "dict[str, Callable[[ModuleType], None]]":
    """Sets the environment, and returns what to do to each module once it is imported. Unless it
    is to `insist`, the user's own settings stay, for a script that reads from its tracker."""
    store = (scratch / "mlruns").as_uri()
    variables = {
        "WANDB_MODE": "disabled",
        "SWANLAB_MODE": "disabled",
        "NEPTUNE_MODE": "debug",
        "COMET_START_ONLINE": "0",
        "CLEARML_OFFLINE_MODE": "1",
        "MLFLOW_TRACKING_URI": store,
        "MLFLOW_ALLOW_FILE_STORE": "true",
    }
    for name, value in variables.items():
        if insist or name not in os.environ:
            os.environ[name] = value
    if not insist:
        return {}
    for name in _REMOVED_VARIABLES:
        os.environ.pop(name, None)
    return {
        **dict.fromkeys(_FORCED_ARGUMENTS, _force_arguments),
        # Every client of MLflow finds its server through this function.
        "mlflow.tracking._tracking_service.utils": lambda module: _force(
            module, "_resolve_tracking_uri", {"tracking_uri": store}
        ),
    }
