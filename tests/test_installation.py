"""The declared requirements, the pinned versions and the environment agree with each other."""

import ast
import importlib.metadata
import sys
import tomllib
import warnings

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from tests.support.harness import PROJECT_ROOT

PROJECT = tomllib.loads((PROJECT_ROOT / "pyproject.toml").read_text())["project"]


def test_the_default_python_meets_the_requirement():
    default_version = (PROJECT_ROOT / ".python-version").read_text().strip()
    assert default_version in SpecifierSet(PROJECT["requires-python"])
    assert default_version == f"{sys.version_info.major}.{sys.version_info.minor}"


def test_every_requirement_is_pinned_and_installed_in_a_version_that_meets_it():
    lines = (PROJECT_ROOT / "constraints.txt").read_text().splitlines()
    pairs = (line.split("==") for line in lines if "==" in line)
    pins = {canonicalize_name(name): version for name, version in pairs}
    optional = [text for texts in PROJECT["optional-dependencies"].values() for text in texts]
    for requirement in map(Requirement, [*PROJECT["dependencies"], *optional]):
        if requirement.name != PROJECT["name"]:
            assert pins[canonicalize_name(requirement.name)] in requirement.specifier
            assert importlib.metadata.version(requirement.name) in requirement.specifier


def test_s3fs_is_of_the_same_release_as_fsspec():
    """With no lower bound, pip resolves s3fs beside boto3 to a version from 2020."""
    versions = [importlib.metadata.version(name).split(".")[:2] for name in ("s3fs", "fsspec")]
    assert versions[0] == versions[1]


def test_the_source_is_valid_python_3_12():
    paths = list((PROJECT_ROOT / "src").rglob("*.py"))
    assert all(ast.parse(path.read_text(), path, feature_version=(3, 12)) for path in paths)


@pytest.mark.parametrize("category", [DeprecationWarning, FutureWarning])
def test_a_deprecated_call_in_the_source_fails_a_test(category):
    with pytest.raises(category):
        warnings.warn_explicit("deprecated", category, "chat.py", 1, "shardwright.data.chat")
