"""Execute the notebooks that are named, or all in ``tutorials/``, and store their outputs in them."""

import os
import sys
from pathlib import Path

import nbformat
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpecManager
from nbclient import NotebookClient

NOTEBOOKS = sorted((Path(__file__).parents[1] / "tutorials").glob("*.ipynb"))
# Progress bars and advice on them would be stored as output.
QUIET = {
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_VERBOSITY": "error",
    "PYTHONWARNINGS": "ignore:IProgress",
}


def execute(path, folder):
    """The notebook with fresh outputs, run in ``folder`` by this interpreter. Its file is left alone."""
    # With no folders to search, "python3" is this interpreter and not a kernel that the user has installed.
    kernel = AsyncKernelManager(kernel_name="python3", kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))
    client = NotebookClient(nbformat.read(path, 4), kernel, record_timing=False, coalesce_streams=True)
    return client.execute(cwd=str(folder), cleanup_kc=True, env=os.environ | QUIET)


if __name__ == "__main__":
    for path in map(Path, sys.argv[1:] or NOTEBOOKS):
        print(f"Running {path.name}", flush=True)
        nbformat.write(execute(path, path.parent), path)
