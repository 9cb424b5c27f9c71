import ast
import subprocess
import sys
from pathlib import Path

import fp8lab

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


def test_the_reference_imports_only_numpy_and_the_standard_library():
    imported = set()
    for path in (PACKAGE / "reference").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                imported |= {alias.name.split(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module.split(".")[0])
    assert imported - sys.stdlib_module_names == {"numpy"}
