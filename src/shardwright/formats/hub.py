"""Files on the Hugging Face Hub, with failures explained."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from shardwright.core.dtypes import dtype_named
from shardwright.core.errors import InputError, summary
from shardwright.core.tree import ParamTree, Tensor, checked_tree

_FILE_SUFFIXES = (".json", ".py", ".txt", ".safetensors", ".pt", ".pth", ".bin", ".npz", ".msgpack", ".index", ".ckpt")
_WEIGHTS = (
    ("model", "safetensors"),
    ("diffusion_pytorch_model", "safetensors"),
    ("pytorch_model", "bin"),
    ("flax_model", "msgpack"),
)


def is_hub_id(source: str) -> bool:
    """Whether a name that is not on disk is worth asking the Hub about."""
    return bool(re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", source, re.ASCII)) and not source.endswith(_FILE_SUFFIXES)


@contextmanager
def explaining(repository: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except InputError:
        raise
    except errors.GatedRepoError:
        raise InputError(f"{repository} is gated. Accept its terms on the Hub, then run `hf auth login`.") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise InputError(
            f"{repository} is neither a path here nor a model on the Hub. If it is private, run `hf auth login`."
        ) from None
    except errors.RemoteEntryNotFoundError as error:
        raise InputError(f"{repository} on the Hub lacks a file that we need. {summary(error)}") from None
    except Exception as error:
        raise InputError(
            f"{repository} is not a path here, and the Hub did not deliver it: {summary(error.__cause__ or error)} "
            "Check the name and the connection, or give a local file or folder."
        ) from None


def download(repository: str, name: str) -> Path:
    from huggingface_hub import hf_hub_download

    with explaining(repository):
        return Path(hf_hub_download(repository, name))


def stored_tensors(repository: str) -> ParamTree | None:
    """From the headers of its safetensors files; `None` if it has none."""
    from huggingface_hub import errors, get_safetensors_metadata

    with explaining(repository):
        try:
            files = get_safetensors_metadata(repository).files_metadata
        except errors.NotASafetensorsRepoError:
            return None
    entries = [entry for file in files.values() for entry in file.tensors.items()]
    tensors = (Tensor(name, tuple(info.shape), dtype_named(info.dtype) or info.dtype) for name, info in entries)
    return checked_tree(
        repository, tensors, ["These are the stored tensors: they may include buffers, and omit tied names."]
    )


def download_weights(repository: str) -> Path:
    """Fetches the first of the usual formats that it has, and returns that file or its index."""
    from huggingface_hub import list_repo_files, snapshot_download

    with explaining(repository):
        files = list_repo_files(repository)
        for stem, suffix in _WEIGHTS:
            pattern = rf"{stem}(-[0-9]+-of-[0-9]+)?\.{suffix}(\.index\.json)?"
            if names := [name for name in files if re.fullmatch(pattern, name)]:
                snapshot_download(repository, allow_patterns=names)
                return download(repository, min(names, key=lambda name: (not name.endswith(".json"), len(name))))
    raise InputError(
        f"{repository} on the Hub has no weights under a usual name. Download the file, and give its path."
    )
