"""What a file may ask of the reader and the weight decoders. Real models stay far below each limit."""

MAX_OPS = 200_000
"""Ops in a file, subgraphs included. Large language models have a few thousand."""

MAX_TABLES = 1_000_000
"""Tables of any kind in a file."""

MAX_ITEMS = 5_000_000
"""Strings and structural numbers (dims, tensor ids, axes) in a file. Weights do not count."""

MAX_DEPTH = 64
"""Tables inside tables. MNN's own verifier stops at the same depth."""

MAX_EXPANSION = 8
"""Bytes reached through offsets per byte stored. It passes 1 only when offsets share their target."""

EXPANSION_SLACK = 1 << 20
"""Bytes allowed on top of ``MAX_EXPANSION``, so that small files may share freely."""

MAX_SPARSITY = 256
"""Weights that sparse layers may declare per byte stored. The densest packing reaches 227."""

SPARSITY_SLACK = 1 << 24
"""Weights allowed in a file on top of ``MAX_SPARSITY``, for layers that are pruned to nothing."""

MAX_FILE_SIZE = (1 << 31) - 1
"""Bytes in a model file, which is all that a FlatBuffer can address. Side files may be larger."""
