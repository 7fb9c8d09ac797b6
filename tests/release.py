"""The last release's files, from git's history."""

import subprocess

from tests.site import ROOT

RELEASE = "e3137ec"


def unpack(folder):
    """False if this checkout's history lacks it."""
    archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True)
    if not archive.returncode:
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return not archive.returncode
