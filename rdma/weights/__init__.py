"""WeightSync: handing new versions of a state_dict from a learner to many readers.

Each rank of the learner publishes its own `shards`, to one of the `sources`: buffers or files. A
reader finds a version that all ranks have, works out its `targets`, and does the `pulling`.
"""
