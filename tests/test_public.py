"""What programs may rely on is listed in public.txt. A line that was released is never removed.

After publishing a name, list it with: python -m tests.test_public > tests/public.txt
"""

import inspect
from pathlib import Path

import msgspec.inspect

import meshctl
from meshctl.actors.endpoints import Endpoint
from meshctl.actors.shape import Point
from meshctl.cli import cli
from meshctl.client.status import Status
from meshctl.client.why import WhyDocument
from meshctl.config.spec import Config
from meshctl.rdma.analysis.results import Report
from meshctl.rdma.buffers.move import Transfer
from meshctl.remote.lighthouse import Lighthouse
from meshctl.report.summary import ReportDocument
from meshctl.store import events
from meshctl.store.history import Offence

CONSTRUCTED = {"LocalJob", "SlurmJob", "RDMABuffer", "RDMATransport", "WeightSync"}
# Programs get these from a call, and never spell their classes' names.
RETURNED = {"<endpoint>": Endpoint, "<lighthouse>": Lighthouse, "<point>": Point}


def spelled(name, thing):
    """With its parameters' names and kinds, if it is a function."""
    if not inspect.isfunction(thing):
        return [name]
    parameters = inspect.signature(thing).parameters.values()
    bare = (p.replace(annotation=p.empty, default=p.empty) for p in parameters if p.name != "self")
    return [name, *(f"{name}({'*, ' * (p.kind == p.KEYWORD_ONLY)}{p})" for p in bare)]


def python_names():
    published = {name: getattr(meshctl, name) for name in meshctl.__all__}
    for name, thing in (published | RETURNED).items():
        yield from spelled(name, thing)
        for member, value in inspect.getmembers(thing) if inspect.isclass(thing) else ():
            is_ours = not member.startswith("_") and not hasattr(Exception, member)
            if is_ours or (member == "__init__" and name in CONSTRUCTED):
                yield from spelled(f"{name}.{member}", value)


def fields(kind, path):
    if isinstance(kind, msgspec.inspect.StructType):
        for field in kind.fields:
            yield f"{path}.{field.encode_name}"
            yield from fields(field.type, f"{path}.{field.encode_name}")
    inner = [getattr(kind, part, None) for part in ("type", "item_type", "value_type")]
    for each in filter(None, [*inner, *getattr(kind, "types", ())]):
        yield from fields(each, path)


def surface():
    yield from python_names()
    for name, command in cli.commands.items():
        yield f"meshctl {name}"
        flags = (flag for p in command.params for flag in (*p.opts, *p.secondary_opts))
        yield from (f"meshctl {name} {flag}" for flag in flags if flag.startswith("-"))
    yield from (f"<transfer>.{index}.{name}" for index, name in enumerate(Transfer._fields))
    documents = {"config": Config, "status": Status, "report": Report, "offence": Offence}
    documents |= {"why": WhyDocument, "run_report": ReportDocument}
    documents |= {f"event.{kind.__struct_config__.tag}": kind for kind in events.KINDS}
    for name, struct in documents.items():
        yield from fields(msgspec.inspect.type_info(struct), name)


def test_no_name_is_withdrawn_or_published_by_accident():
    listed = Path(__file__).with_name("public.txt").read_text().splitlines()
    assert set(surface()) == set(listed)


if __name__ == "__main__":
    print(*sorted(set(surface())), sep="\n")
