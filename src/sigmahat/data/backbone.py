"""A pretrained network that turns each photo into a row of features."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from sigmahat.core.progress import progress_bar
from sigmahat.core.storage import Array
from sigmahat.data.backbone_files import require_library
from sigmahat.data.images import read_image

FOLDER = "backbone"
"""Where its files are kept: beside a study's features, and in each predictor."""
_BATCH = {"cpu": 4, "cuda": 32}  # larger ones fall out of a CPU's cache
_LARGEST_INPUT = 384  # a JPEG is decoded at twice this or more, unless it is smaller
_MOST_ELONGATED = 100  # preprocessing enlarges the short side, and the long one with it


class Backbone:
    def __init__(self, folder: Path, name: str, device: torch.device | str = "cpu") -> None:
        """`name` is what the user calls it."""
        require_library()
        self._device = torch.device(device)
        try:
            self._processor, model, missing = _loaded(folder)
            self._model = getattr(model, "vision_model", model).to(self._device).eval()
            # A classifier such as ViT has no pooling layer, and would be given a random one.
            self._pools = not any("pooler" in key for key in missing)
            if absent := sorted(key for key in missing if "pooler" not in key):
                raise ValueError(f"its files lack the weights {', '.join(absent[:3])}")
            self.width = self._trial()
        except ImportError as error:
            raise ValueError(
                f"The backbone {name} needs a package that is missing or broken ({_cause(error)}). "
                "Install that. torchvision, if there is one, must match torch's build."
            ) from error
        except Exception as error:  # transformers raises all kinds
            raise ValueError(
                f"{name} does not work as a backbone for images ({_cause(error)}). It must be a "
                "vision model that transformers opens with AutoModel and AutoImageProcessor."
            ) from error

    def features(self, files: Sequence[Any], deep_bits: int = 16, workers: int = 1) -> Array:
        """[n, width], after the backbone's own preprocessing. `workers` changes no digit."""
        step = _BATCH[self._device.type]
        found = np.empty((len(files), self.width), np.float32)

        def fill(at: int) -> int:
            photos = [_photo(file, deep_bits) for file in files[at : at + step]]
            found[at : at + step] = self._of(photos)
            return len(photos)

        with (
            progress_bar("Computing features", len(files), "images") as progress,
            ThreadPoolExecutor(workers) as pool,
        ):
            for count in pool.map(fill, range(0, len(files), step)):
                progress.update(count)
        return found

    @torch.inference_mode()
    def _of(self, photos: list[Image.Image]) -> Array:
        outputs = self._model(**self._processor(photos, return_tensors="pt").to(self._device))
        pooled = outputs.get("pooler_output") if self._pools else None
        if pooled is None:  # a map is averaged, and of tokens the first stands for the class
            last = outputs["last_hidden_state"]
            pooled = last.mean((2, 3)) if last.ndim == 4 else last[:, 0]
        return pooled.flatten(1).cpu().numpy()

    def _trial(self) -> int:
        """The number of features."""
        photo = Image.radial_gradient("L").convert("RGB")
        first, second = self._of([photo, photo])
        if not np.allclose(first, second, rtol=0, atol=1e-3 * np.abs(first).max()):
            raise ValueError("it gives other features for the same image each time")
        return len(first)


def _cause(error: BaseException) -> str:
    return _cause(error.__cause__) if error.__cause__ else " ".join(str(error).split())[:400]


def _photo(file: Any, deep_bits: int) -> Image.Image:
    photo = read_image(file, _LARGEST_INPUT, deep_bits).convert("RGB")
    if max(photo.size) > _MOST_ELONGATED * min(photo.size):
        raise ValueError(
            f"The image {file} has {photo.width} × {photo.height} pixels, which is too narrow for "
            "a backbone. Replace or remove it."
        )
    return photo


def _loaded(folder: Path) -> tuple[Any, Any, set[str]]:
    """The image processor, the model, and the names of the weights that the files lack."""
    from transformers import AutoImageProcessor, AutoModel

    safe: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False}
    with _quietly(), torch.random.fork_rng(devices=[]):
        # Pillow resizes alike on every machine, whether or not it has torchvision.
        processor = AutoImageProcessor.from_pretrained(folder, backend="pil", **safe)
        model, report = AutoModel.from_pretrained(
            folder, use_safetensors=True, dtype=torch.float32, output_loading_info=True, **safe
        )
    return processor, model, set(report["missing_keys"])


@contextmanager
def _quietly() -> Iterator[None]:
    """transformers would warn of a classifier's last layer, which is left out on purpose."""
    from transformers.utils import logging

    level, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if has_bars:
            logging.enable_progress_bar()
