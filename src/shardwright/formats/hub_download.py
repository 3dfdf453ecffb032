"""Finds and downloads files on the Hugging Face Hub, with failures explained."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from shardwright.core.dtypes import canonical_dtype
from shardwright.core.errors import InputError, summary
from shardwright.core.files import read_json
from shardwright.core.param_tree import ParamTree, Tensor, checked_tree
from shardwright.formats.checkpoint import beside

_FILE_SUFFIXES = (".json", ".py", ".txt", ".safetensors", ".pt", ".pth", ".bin", ".npz", ".msgpack", ".index", ".ckpt")
_MODELS = ("model.safetensors", "diffusion_pytorch_model.safetensors", "pytorch_model.bin", "flax_model.msgpack")
_ADAPTERS = ("adapter_model.safetensors", "adapter_model.bin")
# What `save_pretrained` writes, in the order in which transformers and diffusers look for it.
WEIGHT_FILES = tuple(name + index for name in _MODELS + _ADAPTERS for index in ("", ".index.json"))
_GAIN_ACCESS = "Accept its terms on the Hub, then run `hf auth login`. To plan, a copy of its config.json is enough."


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
        raise InputError(f"{repository} is gated. {_GAIN_ACCESS}") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise InputError(
            f"{repository} is neither a path here nor a model on the Hub. If it is private, run `hf auth login`."
        ) from None
    except errors.RemoteEntryNotFoundError as error:
        raise InputError(f"{repository} on the Hub lacks a file that we need. {summary(error)}") from None
    except Exception as error:
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
        if isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code in (401, 403):
            raise InputError(f"The Hub refuses us {repository}, which may be gated. {_GAIN_ACCESS}") from None
        raise InputError(
            f"{repository} is not a path here, and the Hub did not deliver it: {summary(error.__cause__ or error)} "
            "Check the name and the connection, or give a local file or folder."
        ) from None


def download(repository: str, name: str) -> Path:
    from huggingface_hub import hf_hub_download

    with explaining(repository):
        return Path(hf_hub_download(repository, name))


def stored_tensors(repository: str) -> ParamTree | None:
    """A repository's tensors, from the headers of its safetensors files; `None` if it has only a config."""
    from huggingface_hub import errors, get_safetensors_metadata

    with explaining(repository):
        try:
            files = get_safetensors_metadata(repository).files_metadata
        except errors.NotASafetensorsRepoError:  # which is also the answer for a name that the Hub does not have
            download(repository, "config.json")
            return None
    entries = [entry for file in files.values() for entry in file.tensors.items()]
    tensors = (Tensor(name, tuple(info.shape), canonical_dtype(info.dtype)) for name, info in entries)
    note = "These are the stored tensors: they may include buffers, and omit tied names."
    return checked_tree(repository, tensors, [note])


def cached_weights(repository: str) -> Path | None:
    """The file or the index that a complete earlier download has left, ours or another library's."""
    from huggingface_hub import try_to_load_from_cache

    with explaining(repository):
        found = (try_to_load_from_cache(repository, name) for name in WEIGHT_FILES)
        files = (Path(file) for file in found if isinstance(file, str))
        return next((file for file in files if all(beside(file, name).is_file() for name in _shards(file))), None)


def download_weights(repository: str) -> Path:
    """Fetches the first of the usual formats that it has, and returns that file or its index.

    Without the Hub, as on most compute nodes, it returns what is in the cache.
    """
    from huggingface_hub import hf_hub_download, list_repo_files

    with explaining(repository):
        try:
            files = list_repo_files(repository)
        except Exception:
            if cached := cached_weights(repository):
                return cached
            raise
        name = next((name for name in WEIGHT_FILES if name in files), None)
        if name is None:
            raise InputError(
                f"{repository} on the Hub has no weights under a usual name. Download the file, and give its path."
            )
        first = download(repository, name)
        for shard in _shards(first):
            beside(first, shard)  # refuses a name that leads out of the cache
            hf_hub_download(repository, shard, revision=first.parent.name)  # a snapshot is named after its commit
    return first


def _shards(weights: Path) -> list[str]:
    return sorted(set(read_json(weights)["weight_map"].values())) if weights.suffix == ".json" else []
