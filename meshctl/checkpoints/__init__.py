"""The Checkpointer, as far as it runs in the user's interpreter. `meshctl.vault` is the other half.

It needs only torch and the standard library of Python 3.10.

A *version* is one save by all ranks, and a *part* is one rank's share of it.
"""
