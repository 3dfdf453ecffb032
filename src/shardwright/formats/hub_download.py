"""Finds and downloads files on the Hugging Face Hub, with failures explained."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from shardwright.core.dtypes import canonical_dtype
from shardwright.core.errors import InputError, summary
from shardwright.core.files import read_json
from shardwright.core.param_tree import ParamTree, Tensor, checked_tree
from shardwright.formats.checkpoint import beside
from shardwright.formats.inference_exports import refuse_exports_among

_FILE_SUFFIXES = (".json", ".py", ".txt", ".safetensors", ".pt", ".pth", ".bin", ".npz", ".msgpack", ".index", ".ckpt")
_MODELS = ("model.safetensors", "diffusion_pytorch_model.safetensors", "pytorch_model.bin", "flax_model.msgpack")
_ADAPTERS = ("adapter_model.safetensors", "adapter_model.bin")
# What `save_pretrained` writes, in the order in which transformers and diffusers look for it.
WEIGHT_FILES = tuple(name + index for name in _MODELS + _ADAPTERS for index in ("", ".index.json"))
_GAIN_ACCESS = "Accept its terms on the Hub, then run `hf auth login`. To plan, a copy of its config.json is enough."


def is_hub_id(source: str) -> bool:
    """Whether a name that is not on disk is worth asking the Hub about."""
    if "/" not in source and source.lower().endswith((".gguf", ".onnx", ".yml", ".yaml")):  # a few repositories end so
        return False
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


def download_if_there(repository: str, name: str) -> Path | None:
    from huggingface_hub import errors, hf_hub_download

    with explaining(repository), suppress(errors.RemoteEntryNotFoundError):
        return Path(hf_hub_download(repository, name))
    return None


def file_names(repository: str) -> list[str]:
    """The repository's files, or none if the Hub does not tell. They serve only to explain what is wrong with it."""
    from huggingface_hub import list_repo_files

    with suppress(InputError), explaining(repository):
        return list_repo_files(repository)
    return []


def stored_tensors(repository: str) -> ParamTree | None:
    """A repository's tensors, from the headers of its safetensors files; `None` if it has no such files."""
    from huggingface_hub import errors, get_safetensors_metadata

    with explaining(repository):
        try:
            files = get_safetensors_metadata(repository).files_metadata
        except errors.NotASafetensorsRepoError:  # which is also the answer for a name that the Hub does not have
            return None
    entries = [entry for file in files.values() for entry in file.tensors.items()]
    tensors = (Tensor(name, tuple(info.shape), canonical_dtype(info.dtype)) for name, info in entries)
    note = "These are the stored tensors: they may include buffers, and omit tied names."
    return checked_tree(repository, tensors, [note])


def _cached_first_files(repository: str) -> list[Path]:
    from huggingface_hub import try_to_load_from_cache

    with explaining(repository):
        found = [try_to_load_from_cache(repository, name) for name in WEIGHT_FILES]
    return [Path(file) for file in found if isinstance(file, str)]


def cached_weights(repository: str) -> Path | None:
    """The file or the index that a complete earlier download has left, ours or another library's."""
    for file in _cached_first_files(repository):
        if all(beside(file, shard).is_file() for shard in set(weight_map(repository, file).values())):
            return file
    return None


def download_first_file(repository: str) -> Path:
    """Of the first of the usual formats that it has, fetches the one file, or else only the index of the shards.

    Without the Hub, as on most compute nodes, it returns what is in the cache. That may be an index with only the
    shards that this host needs.
    """
    from huggingface_hub import list_repo_files

    with explaining(repository):
        try:
            files = list_repo_files(repository)
        except Exception:
            if cached := cached_weights(repository) or next(iter(_cached_first_files(repository)), None):
                return cached
            raise
    name = next((name for name in WEIGHT_FILES if name in files), None)
    if name is None:
        refuse_exports_among(files, repository)
        raise InputError(
            f"{repository} on the Hub has no weights under a usual name. Download the file, and give its path."
        )
    return download(repository, name)


def download_shard(repository: str, index: Path, shard: str) -> Path:
    """Fetches it from the index's commit. The cache's lock lets one process download it while the others wait."""
    from huggingface_hub import errors, hf_hub_download

    if (cached := beside(index, shard)).is_file():  # `beside` refuses a name that leads out of the cache
        return cached
    with explaining(repository):
        try:
            return Path(hf_hub_download(repository, shard, revision=index.parent.name))  # named after its commit
        except errors.LocalEntryNotFoundError as error:
            if isinstance(error.__cause__, errors.HfHubHTTPError):
                raise
            raise InputError(
                f"{shard} of {repository} is not in this host's cache, and the Hub did not deliver it: "
                f"{summary(error.__cause__ or error)} To fetch all the files, run `hf download {repository}`."
            ) from None


def download_weights(repository: str) -> Path:
    """Fetches all of the first of the usual formats that it has, and returns that file or its index."""
    first = download_first_file(repository)
    for shard in sorted(set(weight_map(repository, first).values())):
        download_shard(repository, first, shard)
    return first


def weight_map(repository: str, first_file: Path) -> dict[str, str]:
    """Each tensor's shard. It is empty if the file is not an index."""
    if first_file.suffix != ".json":
        return {}
    index = read_json(first_file)
    shards = index.get("weight_map") if isinstance(index, dict) else None
    if not (isinstance(shards, dict) and all(isinstance(shard, str) for shard in shards.values())):
        raise InputError(f"{first_file.name} of {repository} has no weight_map from tensors to files.")
    return shards
