"""Sharing a test's cases between `make test` and `make long`."""

import pytest


def mostly_long(cases, *, every):
    """The first of every so many cases stays in `make test`."""
    return [
        pytest.param(
            *(case if isinstance(case, tuple) else (case,)),
            marks=[pytest.mark.long] if index % every else [],
        )
        for index, case in enumerate(cases)
    ]
