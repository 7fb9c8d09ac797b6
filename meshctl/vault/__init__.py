"""The vault: the process on each host in whose memory checkpoints outlive their workers.

An agent forks it when it is first needed. Workers save into its `shelves` and load through its
`desk`. It `copies` their parts to a peer's vault, and has the newest version written to `disk`.
"""
