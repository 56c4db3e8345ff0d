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


@pytest.mark.parametrize(("module", "allowed"), [("sb3", True), ("envpool", False)])
@pytest.mark.parametrize("library", ["torch", "stable_baselines3"])
def test_only_the_adapters_of_torch_libraries_may_load_torch(tmp_path, module, library, allowed):
    (tmp_path / "client/adapters").mkdir(parents=True)
    (tmp_path / f"client/adapters/{module}.py").write_text(f"import {library}")
    assert (not check_imports.breaches(tmp_path)) == allowed
