import pytest

from shardwright.data.discovery import find_files
from shardwright.data.store_writer import open_store
from shardwright.data.tokenizer import find_tokenizer
from shardwright.settings.data import DataSettings


@pytest.fixture
def build_store(tmp_path):
    """A function that returns the token store for `path`, using a cache in `tmp_path`."""

    def build_store(path, tokenizer_source="bytes", vocab_size=320, **data):
        cache_directory = tmp_path / "cache"
        settings = DataSettings(cache=str(cache_directory), **data)
        tokenizer = None
        if tokenizer_source:
            tokenizer = find_tokenizer("data.tokenizer", str(tokenizer_source))
        data_files = find_files("data.train", [str(path)], cache_directory)
        return open_store("data.train", data_files, settings, tokenizer, vocab_size)

    return build_store
