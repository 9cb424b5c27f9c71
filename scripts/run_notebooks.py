"""Run the notebooks, each in a scratch folder: python scripts/run_notebooks.py [--write] [FILE ...]

With --write, their outputs are stored in them.
"""

import argparse
import tempfile
import time
from pathlib import Path

import nbformat
from jupyter_client import AsyncKernelManager
from nbclient import NotebookClient

NOTEBOOKS = Path(__file__).parents[1] / "notebooks"


def run(path):
    notebook = nbformat.read(path, as_version=4)
    with tempfile.TemporaryDirectory() as folder:
        kernel = AsyncKernelManager(transport="ipc", ip=str(Path(folder, "kernel")))  # no port
        client = NotebookClient(notebook, kernel, record_timing=False, coalesce_streams=True)
        client.execute(cwd=folder, cleanup_kc=True)
    notebook.metadata.pop("widgets", None)
    for cell in notebook.cells:
        if cell.cell_type == "code":  # stderr has progress bars, and warnings with local paths
            cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
    return notebook


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true")
    parser.add_argument("files", nargs="*", type=Path)
    options = parser.parse_args()
    for path in options.files or sorted(NOTEBOOKS.glob("*.ipynb")):
        start = time.monotonic()
        notebook = run(path)
        if options.write:
            nbformat.write(notebook, path)
        print(f"{path.name}: {time.monotonic() - start:.0f} s")


if __name__ == "__main__":
    main()
