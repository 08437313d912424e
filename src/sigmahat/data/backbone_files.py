"""Find a pretrained backbone's files in a folder or on the Hugging Face hub. Needs no torch."""

import re
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

USUAL_BACKBONE = "facebook/dinov2-small"
# Settings and safetensors alone, so that no code of the model's is run and nothing is unpickled.
_PATTERNS = ["config.json", "*processor_config.json", "model*.safetensors*"]
_ON_THE_HUB = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def local_folder(backbone: str) -> Path | None:
    """None for a name on the hub."""
    folder = Path(backbone).expanduser()
    if folder.is_dir():
        return folder
    if folder.exists() or not _ON_THE_HUB.fullmatch(backbone):
        raise ValueError(
            f"The backbone {backbone} is neither a folder in {Path.cwd()} nor a name on the "
            f"Hugging Face hub, such as {USUAL_BACKBONE}."
        )
    return None


def require_library() -> None:
    if not find_spec("transformers"):
        raise ValueError(
            "A pretrained backbone needs sigmahat's `photos` extra. Install it with "
            "`pip install transformers`."
        )


def backbone_files(backbone: str) -> list[Path]:
    """Downloaded only if they are not in Hugging Face's cache."""
    require_library()
    files = _files_in(local_folder(backbone) or _from_the_hub(backbone))
    if not _suffice(files):
        raise ValueError(
            f"The backbone {backbone} lacks config.json or model.safetensors. Write a model and "
            "its image processor into one folder with their save_pretrained, and name that."
        )
    return files


def _files_in(folder: Path) -> list[Path]:
    return sorted(file for pattern in _PATTERNS for file in folder.glob(pattern))


def _suffice(files: list[Path]) -> bool:
    return any(f.name == "config.json" for f in files) and any(
        f.suffix == ".safetensors" for f in files
    )


def _from_the_hub(name: str) -> Path:
    from huggingface_hub import snapshot_download

    with suppress(OSError):
        cached = Path(snapshot_download(name, allow_patterns=_PATTERNS, local_files_only=True))
        files = _files_in(cached)
        if _suffice(files) and any("processor" in file.name for file in files):
            return cached
    try:
        return Path(snapshot_download(name, allow_patterns=_PATTERNS))
    except Exception as error:  # the hub's own, and those of whichever HTTP client it uses
        reason = str(error).strip().partition("\n")[0].partition(". ")[0]
        raise OSError(
            f"Could not download the backbone {name} from the Hugging Face hub ({reason}). If the "
            f"name is right, run `hf download {name} --local-dir backbone` on a machine with a "
            "network, copy that folder here, and name it with `--backbone backbone`, or as "
            "data.backbone in a config."
        ) from error
