"""A checkpoint's `manifest.json`, which describes its content and has every file's checksum.

The field names of these models are part of the stored format.
"""

import builtins
import errno
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any

import xxhash
from pydantic import BaseModel, Field, ValidationError

from shardwright import checksummed_json, files
from shardwright.errors import InputError, TransientError

FORMAT = 1
FILE_NAME = "manifest.json"
WEIGHTS_SLOT = "weights"  # the optimizer names its own slots


def get_shard_file_name(rank: int) -> str:
    return f"rank-{rank:05}.safetensors"


class DamagedCheckpointError(InputError):
    """A checkpoint file is missing, or differs from what was written."""


def _read_with_retries[T](
    read_file: Callable[[Path], T], path: Path, retry_delays_seconds: Sequence[float] = (0.2, 2)
) -> T:
    """Return `read_file(path)`. Busy or unreachable storage does not count as damage."""
    try:
        return read_file(path)
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        raise DamagedCheckpointError(f"{path} is missing") from None
    except OSError as error:
        if retry_delays_seconds:
            time.sleep(retry_delays_seconds[0])
            return _read_with_retries(read_file, path, retry_delays_seconds[1:])
        is_bad_sector = error.errno == errno.EIO and not files.is_remote(path)
        error_type = DamagedCheckpointError if is_bad_sector else TransientError
        raise error_type(f"cannot read {path}: {error}") from None


class FileChecksum(BaseModel):
    """The size and hash of a file as it was written."""

    bytes: int
    xxh3_128: str

    @classmethod
    def from_content(cls, content: "builtins.bytes") -> "FileChecksum":
        return cls(bytes=len(content), xxh3_128=xxhash.xxh3_128_hexdigest(content))


class Progress(BaseModel):
    """The training state other than tensors."""

    step: int = 0
    samples: int = 0  # the data position: sequences consumed so far, over all ranks
    updates: int = 0  # optimizer updates, including those of the runs that this one branched from
    loss_scale: tuple[float, int] | None = None  # in fp16: its value, and steps since it changed
    missed: dict[str, int] = {}  # by parameter, the number of updates in which it was unused
    # For each local SGD replica: its `updates`, `missed` and `loss_scale`.
    replicas: list[tuple[int, dict[str, int], tuple[float, int] | None]] = []
    replayed: int = 0  # the last step at which every device passed the determinism check
    losses: list[float] = []  # of the latest steps, for spike detection
    spike_starts: list[int] = []  # the first step with a high loss, for each reported spike
    rise_start: int | None = None  # the first step of a current high loss, not yet reported


class Identity(BaseModel):
    """Content hashes of a run's inputs. A hash is empty if the run has no such input."""

    weights: str
    tokenizer: str
    data: str
    # The next three fields and the hashes determine the sample at each data position. They
    # include the entries of the runs that this one branched from.
    order: int = 1  # the version of the sample order
    shares: dict[int, list[float]] = {}  # by position, the mixture weights from there on
    skips: dict[int, int] = {}  # by position, the number of samples skipped there
    # For each id from data.add_tokens, the ids that encoded its text before.
    added: dict[int, tuple[int, ...]] = {}
    revision: str = ""  # model.revision as it was requested; the settings have its commit
    # Of a `fit` run's dataset and loss, by component: a digest, then any floating-point statistics.
    fingerprints: dict[str, tuple[str, float, float]] = {}


class Manifest(BaseModel):
    """The description of a checkpoint or a snapshot. It is written after all of `files`."""

    format: int = FORMAT
    progress: Progress
    settings: dict[str, Any]
    identity: Identity
    slots: list[str]  # a tensor is stored as `SLOT/PARAMETER`
    shapes: dict[str, tuple[int, ...]]  # of the unsharded parameters
    frozen: list[str] = []  # parameters with no optimizer state
    files: dict[Annotated[str, Field(pattern=r"^(\w[\w.-]*/)?\w[\w.-]*$")], FileChecksum]

    def write(self, directory: Path, file_name: str = FILE_NAME) -> None:
        checksummed_json.write_record(directory / file_name, self.model_dump(mode="json"))

    @classmethod
    def read(cls, directory: Path, file_name: str = FILE_NAME) -> "Manifest":
        """Raises DamagedCheckpointError if the file is missing or invalid."""
        path = directory / file_name
        try:
            record = _read_with_retries(files.load_json_object, path)
        except InputError as error:
            raise DamagedCheckpointError(str(error)) from None
        if not checksummed_json.verify_record(record, FORMAT, path):
            raise DamagedCheckpointError(f"{path} does not match its checksum")
        try:
            return cls.model_validate(record)
        except ValidationError as error:
            field_name = error.errors()[0]["loc"][0]
            raise DamagedCheckpointError(f"{path} has an invalid field {field_name}") from None

    @property
    def shard_files(self) -> list[str]:
        return [name for name in self.files if name.endswith(".safetensors")]

    @property
    def model_files(self) -> list[str]:
        """The config and tokenizer files, which are copies of those of the source model."""
        return [name for name in self.files if not name.endswith(".safetensors")]

    def fetch_model_directory(self, checkpoint: Path, cache_directory: Path) -> Path:
        """Return a local directory with `model_files`, downloading them if they are remote."""
        if not files.is_remote(checkpoint):
            return checkpoint
        checksums = {name: self.files[name].xxh3_128 for name in self.model_files}
        local_directory = cache_directory / "carried" / files.compute_digest(checksums)
        local_directory.mkdir(parents=True, exist_ok=True)
        for name in checksums:
            local_path = local_directory / name
            if not local_path.exists():
                local_path.parent.mkdir(exist_ok=True)
                files.write_atomically(local_path, (checkpoint / name).read_bytes())
        return local_directory

    def find_damage(self, directory: Path, file_names: Iterable[str]) -> str | None:
        """Describe the first of `file_names` that is damaged, or return None if all are valid."""
        for name in file_names:
            path = directory / name
            expected = self.files[name]
            try:
                size = _read_with_retries(lambda path: path.stat().st_size, path)
                if size != expected.bytes:
                    return f"{path} has {size} bytes, not {expected.bytes}"
                if _read_with_retries(files.compute_file_checksum, path) != expected.xxh3_128:
                    return f"{path} does not match its checksum"
            except DamagedCheckpointError as error:
                return str(error)
        return None
