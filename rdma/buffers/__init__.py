"""Moving tensors between the processes of a run.

A buffer's `owner` answers requests about it. Whoever transfers is a `peer` of that owner, and
uses the best channel that both have: a memory copy (`same_host`), verbs (`rails`), or TCP.
Their `messages` travel over a `connection`. GPU memory is registered directly (`dmabuf`), or else
passes through host memory (`staging`).
"""
