import check_imports
import pytest


@pytest.mark.parametrize(
    ("folder", "line", "allowed"),
    [
        ("client", "from envwire.protocol import codec", True),
        ("client", "from envwire.server.daemon import serve", False),
        ("client", "def late():\n    from envwire import workers", False),
        ("client", "from ..server import daemon", False),
        ("trainer", "import envwire", False),
        ("trainer", "import torch", True),
        ("api", "import torch.nn", False),
        ("protocol", "import zmq", False),
    ],
)
def test_the_import_check_tells_breaches_from_the_rest(tmp_path, folder, line, allowed):
    (tmp_path / folder).mkdir()
    (tmp_path / folder / "module.py").write_text(line)
    assert (not check_imports.breaches(tmp_path)) == allowed
