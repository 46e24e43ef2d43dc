from pathlib import Path

import pytest

from truetally.core.errors import UnreadableFile
from truetally.review.files import read_studies


@pytest.fixture
def samples():
    return Path(__file__).parents[1] / "support" / "samples"


@pytest.fixture
def read(tmp_path):
    """Read text or bytes from a file whose name gives no hint of its form."""

    def read(content, reader=read_studies):
        path = tmp_path / "file"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return list(reader(path))

    return read


@pytest.fixture
def refusal(read):
    """The message that refuses some content."""

    def refusal(content, reader=read_studies):
        with pytest.raises(UnreadableFile) as raised:
            read(content, reader)
        return str(raised.value)

    return refusal
