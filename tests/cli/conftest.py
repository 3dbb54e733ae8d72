import textwrap

import pytest


@pytest.fixture
def write(tmp_path):
    """Writes a file in the test's folder from pieces of indented code, and returns its path."""

    def write(name, *parts):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_text("".join(map(textwrap.dedent, parts)))
        return path

    return write
