"""Every patch of torch and torchft, and every use of their private parts, in a file for each.

`patch.py` has what they share: the version check, and the warning when a patch does not apply.
tests/worker/test_compat.py tries each patch on the installed releases, and on changed ones.
"""
