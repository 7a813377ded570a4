import shutil

import pytest

import tformer
from tests.interop.samples import sample


@pytest.fixture(scope="module")
def exported(letters, tmp_path_factory):
    tformer.export(sample("llama", letters), folder := tmp_path_factory.mktemp("llama"))
    return folder


@pytest.fixture
def folder(exported, tmp_path):
    return shutil.copytree(exported, tmp_path / "model")
