"""The files that a module's imported models came from, which a save must not leave without weights."""

import os
from pathlib import Path

from torch import nn

from ..format.errors import MNNError, printable
from ..format.files import side_file_paths
from ..model.module import Model
from .packing import side_path


def check_sources(path: Path, module: nn.Module) -> None:
    """Refuse to write over a source's side file, unless the source is replaced along with it."""
    targets = [target for target in (path, side_path(path)) if os.path.exists(target)]
    sources = {x.source.path for x in module.modules() if isinstance(x, Model) and x.source.external}
    for source in filter(None, sources if targets else ()):
        if os.path.realpath(source) == os.path.realpath(path):
            continue
        for side in filter(os.path.exists, side_file_paths(Path(source))):
            if any(target.samefile(side) for target in targets):
                raise MNNError(
                    f"that would overwrite {printable(str(side), 1000)}, which holds the weights of "
                    f"{printable(str(source), 1000)}; choose another path"
                )
