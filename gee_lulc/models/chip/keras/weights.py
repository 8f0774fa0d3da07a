"""Read pretrained safetensors weights from a Hugging Face repository, a directory or a file."""

import os
from pathlib import Path

import numpy as np

from ....errors import ModelError, require_extra

_WEIGHTS_FILE = "model.safetensors"


def read_weights(source: str) -> dict[str, np.ndarray]:
    with require_extra("deep", "A pretrained network"):
        import safetensors

    path = Path(source)
    path = (
        path / _WEIGHTS_FILE
        if path.is_dir()
        else path
        if path.exists() or path.is_absolute()
        else _download_weights(source)
    )
    try:
        with safetensors.safe_open(path, "numpy") as file:
            tensor_names = [name for name in file.keys() if not name.startswith(("pre_logits.", "head."))]  # noqa: SIM118
            return {name: file.get_tensor(name).astype(np.float32, copy=False) for name in tensor_names}
    except (OSError, TypeError, safetensors.SafetensorError) as error:
        raise ModelError(
            f"weights: {path} can't be read ({error}). Give a directory that contains a complete {_WEIGHTS_FILE}."
        ) from None


def _download_weights(repository: str) -> Path:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    import huggingface_hub

    try:
        cached_path = huggingface_hub.try_to_load_from_cache(repository, _WEIGHTS_FILE)
        return Path(
            cached_path if isinstance(cached_path, str) else huggingface_hub.hf_hub_download(repository, _WEIGHTS_FILE)
        )
    except Exception as error:  # its HTTP and Xet clients raise unrelated types, which vary by version
        raise ModelError(
            f"The weights {repository} are not a local directory, and could not be downloaded from Hugging Face "
            f"({type(error).__name__}). Check the connection; or fetch its {_WEIGHTS_FILE} elsewhere, "
            "and set `weights` to its directory."
        ) from None
