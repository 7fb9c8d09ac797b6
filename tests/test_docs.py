"""The manual must name all that is public, and nothing that is not there."""

import re

import click
import pytest

import meshctl
from meshctl.cli import cli
from meshctl.cli.inject import FAULTS
from meshctl.config import spec
from meshctl.config.load import load
from meshctl.config.reader import keys_of, unwrap
from meshctl.rdma.host.findings import FIXES
from tests.site import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def page(name):
    return (ROOT / "docs" / f"{name}.md").read_text()


def blocks(path, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", path.read_text())


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(path):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", path.read_text()):
        found = path.parent / target if target else path
        assert found.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", found.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_examples_are_valid(path, tmp_path):
    for config in blocks(path, "yaml"):
        (tmp_path / "example.yaml").write_text(config)
        assert load(tmp_path / "example.yaml").hosts
    for program in blocks(path, "python"):
        compile(program, path, "exec")
        assert set(re.findall(r"\bmeshctl\.(\w+)", program)) <= set(meshctl.__all__)
    for name, rest in re.findall(
        r"(?m)^(?:\$ )?meshctl ([a-z-]+)(.*)", "".join(blocks(path, "(?:sh|console)"))
    ):
        flags = {flag for parameter in cli.commands[name].params for flag in parameter.opts}
        assert set(re.findall(r" (--?[a-z-]+)", re.split(" -- |#", rest)[0])) <= flags


def test_every_command_and_flag_is_listed():
    rows = dict(reversed(re.findall(r"(?m)^\| `([a-z-]+)\b(.*)", page("cli"))))
    for name, command in cli.commands.items():
        for option in (p for p in command.params if isinstance(p, click.Option)):
            assert option.opts[0] in rows[name], (name, option.opts)


def test_every_config_key_is_listed():
    def keys(section, prefix=""):
        for name, info in keys_of(section).items():
            kind = unwrap(info.type)[0]
            nested = isinstance(kind, type) and issubclass(kind, spec.Section)
            yield from keys(kind, f"{name}.") if nested else [prefix + name]

    listed = re.findall(r"(?m)^\| `([a-z_.]+)` \|", page("config"))
    assert sorted(listed) == sorted(keys(spec.Config))


def test_every_finding_fault_and_python_name_is_listed():
    assert sorted(re.findall(r"(?m)^\| `([a-z-]+)` \|", page("findings"))) == sorted(FIXES)
    assert [fault for fault in FAULTS if f"`{fault}`" not in page("fault-tolerance")] == []
    python = page("python") + page("buffers")
    assert [name for name in meshctl.__all__ if not re.search(rf"\b{name}\b", python)] == []
    assert all(getattr(meshctl, name) for name in meshctl.__all__)
