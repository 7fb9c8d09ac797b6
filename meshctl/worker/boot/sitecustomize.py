"""Python imports this at every start below a worker, however many wrappers lie between."""

import sys

import meshctl_start

is_loaded = meshctl_start.load_package()

# The interpreter's own sitecustomize, which this one has hidden.
this = sys.modules.pop("sitecustomize")
try:
    import sitecustomize  # noqa: F401
except ImportError as error:
    if error.name != "sitecustomize":
        raise
finally:
    sys.modules.setdefault("sitecustomize", this)
    if is_loaded:
        from meshctl.worker import attach

        attach.at_interpreter_start()
