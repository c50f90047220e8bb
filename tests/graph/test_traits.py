"""The table of op traits is complete."""

import mnn_torch
from mnn_torch.graph import traits
from mnn_torch.graph.traits import TRAITS


def test_every_op_has_exactly_one_row():
    listed = [name for names in traits._ROWS.values() for name in names.split()]
    assert len(listed) == len(TRAITS)
    assert TRAITS.keys() == mnn_torch.supported_ops()
