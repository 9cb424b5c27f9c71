import ast
import subprocess
import sys
from pathlib import Path

import numpy as np

import fp8lab
from fp8lab.interop.files import save

PACKAGE = Path(fp8lab.__file__).parent


def run(code):
    setup = f"import sys; sys.path.insert(0, {str(PACKAGE.parent)!r})\n"
    return subprocess.run([sys.executable, "-c", setup + code], capture_output=True, text=True)


def test_importing_and_a_passing_check_load_nothing_heavy():
    done = run(
        "import fp8lab; fp8lab.vis_close([1.0], [1.0])\n"
        "print({'torch', 'triton', 'matplotlib'} & set(sys.modules))"
    )
    assert done.stdout.strip() == "set()", done.stderr


def test_without_torch_the_demo_says_what_to_install():
    done = run("sys.modules['torch'] = None\nfrom fp8lab.cli import main; sys.exit(main(['demo']))")
    assert done.returncode == 2
    assert 'pip install ".[kernels]"' in done.stderr


def test_without_torch_files_are_compared_and_what_needs_it_says_so():
    np.savez("a.npz", out=np.ones(3))
    save(Path("b.safetensors"), {"o": np.ones(3, "bfloat16")}, "test")
    Path("c.pt").write_bytes(b"\x80\x02")
    done = run(
        "sys.modules['torch'] = None\nimport fp8lab; from fp8lab.cli import main\n"
        "print([main(['diff', 'a.npz', other]) for other in ('b.safetensors', 'c.pt')])\n"
        "with fp8lab.capture(): pass"
    )
    assert done.stdout.endswith("[0, 2]\n")
    assert done.stderr.count("needs torch, which is missing. Run pip install torch") == 2


def test_every_public_name_is_there():
    assert all(getattr(fp8lab, name) and name in dir(fp8lab) for name in fp8lab.__all__)
    assert not hasattr(fp8lab, "nothing")


def test_the_reference_imports_only_numpy_and_the_standard_library():
    imported = set()
    for path in (PACKAGE / "reference").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                imported |= {alias.name.split(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module.split(".")[0])
    assert imported - sys.stdlib_module_names == {"numpy"}
