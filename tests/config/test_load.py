import re

import jsonschema
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from meshctl import ConfigError
from meshctl.config.load import load
from meshctl.config.schema import schema
from tests.site import ROOT

SAMPLES = sorted((ROOT / "configs").glob("*.yaml"))


@pytest.fixture
def read(tmp_path):
    def read(text, *args):
        (tmp_path / "mesh.yaml").write_bytes(text.encode() if isinstance(text, str) else text)
        return load(tmp_path / "mesh.yaml", *args).config

    return read


def in_keys(change):
    """A form of a config in which `change` has respelled the keys of the first two levels."""
    key = re.compile(r"^ {0,2}[a-z_]+:", re.MULTILINE)

    def form(text):
        return key.sub(lambda match: change(match[0]), text).encode()

    return form


FORMS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "big-endian utf-16": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "big-endian utf-16 without a bom": lambda text: text.encode("utf-16-be"),
    "little-endian utf-16 without a bom": lambda text: text.encode("utf-16-le"),
    "utf-32": lambda text: text.encode("utf-32"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "hyphens": in_keys(lambda key: key.replace("_", "-")),
    "upper-case keys": in_keys(str.upper),
    "upper-case choices": lambda text: re.sub(
        r": (slurm|require)", lambda m: m[0].upper(), text
    ).encode(),
    "document markers": lambda text: f"---\n{text}...\n".encode(),
    "empty sections": lambda text: f"{text}setup:\n".encode(),
    "merge key": lambda text: (
        "x-size: &size {replicas: 2}\n" + text.replace("replicas: 2", "<<: *size")
    ).encode(),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.name)
def test_every_sample_means_the_same_however_it_is_saved(read, sample, form):
    assert read(FORMS[form](sample.read_text())) == read(sample.read_text())


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.name)
def test_the_schema_takes_the_samples_and_not_a_typo(sample):
    config = yaml.safe_load(sample.read_text())
    jsonschema.validate(config, schema())
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({**config, "mesh": {"replica": 2}}, schema())


def test_an_option_whose_variable_is_unset_is_left_out(read):
    config = read(
        "slurm:\n  time: ${UNSET:-}\n  mem: ${UNSET:-}\n"
        "  extra: ['--account=${UNSET:-}', --contiguous]\n"
    )
    assert config.slurm.options == {"contiguous": True}


def test_yamls_traps_do_not_bite(read):
    config = read(
        "name: 007\nrdma: {mode: off}\n"
        "slurm: {time: 12:00:00, account: no, qos: 1e3, exclusive: no}\n"
        "trainer:\n  command: [echo, 010, on, 1.10, null, {replica}]\n"
        "  env: {A: no, B: 0x10, C: }\n"
    )
    assert (config.name, config.rdma.mode) == ("007", "off")
    assert config.slurm.options == {
        "time": "12:00:00",
        "account": "no",
        "qos": "1e3",
        "exclusive": False,
    }
    assert config.trainer.command == ("echo", "010", "on", "1.10", "null", "{replica}")
    assert config.trainer.env == {"A": "no", "B": "0x10", "C": ""}


def test_units(read):
    config = read(
        "slurm: {time: 1d12h, mem: 1.5 GiB, extra: [--switches=1@5:00, --new-flag]}\n"
        "rdma: {min_gbps: 350 Gb/s, devices: [mlx5_0, mlx5_1]}\n"
        "recovery: {host_timeout: 1m30s, hang_timeout: off}\n"
        "lighthouse: {heartbeat_timeout: 500ms}\n"
    )
    options = {"time": "1-12:00:00", "mem": "1536M", "switches": "1@5:00", "new-flag": True}
    assert config.slurm.options == options
    assert (config.rdma.min_gbps, config.rdma.devices) == (350, "=mlx5_0,mlx5_1")
    assert (config.recovery.host_timeout, config.recovery.hang_timeout) == (90, None)
    assert config.lighthouse.heartbeat_timeout == 0.5


def test_a_lighthouse_comes_with_replicas_or_its_section(read):
    texts = ("mesh:", "lighthouse:", "mesh: {replicas: 2}")
    assert [read(text).lighthouse is not None for text in texts] == [False, True, True]


def test_variables_stay_one_word(read, monkeypatch):
    monkeypatch.setenv("DATA", "my data; rm 'x'")
    config = read("trainer:\n  command: run ${DATA} ${UNSET:-2} $${KEPT} $PLAIN {other}\n")
    assert config.trainer.command == ("run", "my data; rm 'x'", "2", "${KEPT}", "$PLAIN", "{other}")


def test_overrides(read, monkeypatch):
    monkeypatch.setenv("MESHCTL_RDMA", "OFF")
    sets = ["mesh.hosts_per_replica=3", "trainer.env.Path=a: b #c", "setup=[one, two]"]
    config = read("mesh: {hosts-per-replica: 2}\nrdma: {mode: require}", sets, ["echo", "${X}"])
    assert (config.mesh.hosts_per_replica, config.rdma.mode, config.setup) == (
        3,
        "off",
        ("one", "two"),
    )
    assert (config.trainer.env, config.trainer.command) == ({"Path": "a: b #c"}, ("echo", "${X}"))
    with pytest.raises(ConfigError, match=r"^--set mesh.replica: unknown key 'replica'"):
        read("mesh:", ["mesh.replica=2"])


def alias_bomb(levels=12, width=9):
    """A few lines of lists, each of which repeats the one before it `width` times."""
    lines = []
    item = "a"
    for level in range(levels):
        items = ", ".join([item] * width)
        lines.append(f"x-{level}: &a{level} [{items}]")
        item = f"*a{level}"
    return "\n".join(lines)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("slurm:\n  partiton: gpu", ":2: unknown key 'partiton'; did you mean 'partition'?"),
        ("replicas: 2", ":1: unknown key 'replicas'; it belongs under 'mesh'"),
        (
            "trainer:\ncommand: x",
            ":2: unknown key 'command'; it belongs under 'health' or 'trainer'",
        ),
        ("mesh:\n  replicas: 2\n  replicas: 3", ":3: 'replicas' is repeated (first at"),
        ("slurm:\n  cpus_per_task: 1\n  cpus-per-task: 2", ":3: 'cpus-per-task' is repeated"),
        ("# note:\xa0x\nname: a\nmesh: [\n", "not valid YAML"),
        ("name:\xa0a\nmesh:\n  spares: 1", "a no-break space"),
        ("mesh:\n\treplicas: 2", ":2: a tab; YAML needs spaces"),
        ("mesh:\n  replicas: two", ":2: mesh.replicas is 'two': expected a whole number"),
        ("mesh:\n  replicas:2", ":1: mesh must hold `key: value` lines"),
        ("mesh: {replicas: 999999999}", "takes 256 at most"),
        ("allocator: slrum", "did you mean 'slurm'?"),
        ("recovery: {host_timeout: 10 parsecs}", "expected a duration"),
        ("lighthouse:\n  min_replicas: 2", ":2: min_replicas is more than mesh.replicas"),
        ("slurm:\n  mem: 1G\n  mem_per_cpu: 1G", ":3: SLURM takes only one of mem and mem-per-cpu"),
        ("slurm: {nodes: 2}", "the mesh section sets the number of hosts"),
        ('slurm: {comment: "a\\n#SBATCH -N9"}', "cannot hold a line break"),
        ("slurm: {extra: [-C fast]}", "as --name or --name=value"),
        ("slurm: {exclude: 'n[1-99999999]'}", "more than 65536 hosts"),
        ("name: ../up", "no /"),
        ("trainer: {env: {A: b}}", "trainer needs a 'command'"),
        ("trainer: {command: a && b}", "runs without a shell"),
        ('trainer: {command: "a \'b"}', "no closing quotation"),
        ("trainer: {command: a, workdir: nowhere}", "is not a folder"),
        ("trainer:\n  command: a ${NOT_SET}", ":2: ${NOT_SET} is not set"),
        ("name: !!python/object:os.system x", "tags are not supported"),
        ("name: a\n---\nname: b", "a second document"),
        ("x-a: &a [*a]", "levels"),
        pytest.param(alias_bomb(), "more than 20000 values", id="alias bomb"),
        pytest.param("#" * 2**21, "1 MiB at most", id="huge"),
        pytest.param("[" * 5000, "deep", id="deep"),
        (b"mesh:\nname: caf\xe9", ":2: not UTF-8 or UTF-16; save the file as UTF-8"),
        (b"\xef\xbb\xbfmesh:\n#\xe9", ":2: not UTF-8 or UTF-16; save the file as UTF-8"),
        pytest.param("name: a".encode("utf-16")[:-1], "save the file as UTF-8", id="cut short"),
        ("```yaml\nname: a\n```", ":1: a Markdown code fence; remove the lines"),
        ("name: a\u200db", "cannot hold the unprintable '\\u200d'; remove it"),
        ("", "the config is empty"),
    ],
)
def test_a_mistake_gets_its_place_and_its_fix(read, text, message):
    with pytest.raises(ConfigError) as refusal:
        read(text)
    assert message in str(refusal.value)
    assert "mesh.yaml" in str(refusal.value)


@given(st.data())
def test_no_damage_to_a_config_gives_a_traceback(tmp_path_factory, data):
    text = SAMPLES[-1].read_text()
    for _ in range(3):
        at = data.draw(st.integers(0, len(text)))
        damage = data.draw(st.text(":-[]{}&*!|>'\"#\n\t $0é\x01", max_size=3))
        text = text[:at] + damage + text[at + 1 :]
    path = tmp_path_factory.getbasetemp() / "damaged.yaml"
    path.write_text(text)
    try:
        assert load(path).hosts >= 1
    except ConfigError as error:
        assert "damaged.yaml" in str(error)


def test_overrides_are_kept_for_ls_without_their_secrets():
    given = ["trainer.env.LR=0.1", "trainer.env.HF_TOKEN=hush"]
    assert load({}, given, ["true"]).overrides == (given[0], "trainer.env.HF_TOKEN=...")


@pytest.mark.parametrize(
    ("paths", "fix"),
    [
        ("[s3://bucket/x]", "mounted file system"),
        ("[$HOME]", "${NAME}"),
        ("['{run_dir}/ckpt']", "checked anyway"),
        ("[data/*]", "name the folder above"),
        ("/tmp, /var", "as a list"),
    ],
)
def test_a_health_path_that_cannot_be_meant_literally_is_refused(read, paths, fix):
    with pytest.raises(ConfigError) as refusal:
        read(f"health:\n  paths: {paths}\n")
    assert fix in str(refusal.value)


def test_health_takes_the_home_folder_and_points_out_a_folder_yet_to_be_made(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    (tmp_path / "data").mkdir()
    health = {"command": "~/check ~", "paths": [f"{tmp_path}/data", f"{tmp_path}/new", "~/x"]}
    plan = load({"health": health, "trainer": {"command": "true", "workdir": str(tmp_path)}})
    assert (plan.config.health.command, plan.config.health.paths[2]) == (
        ("/home/me/check", "~"),
        "/home/me/x",
    )
    (notice,) = (each for each in plan.notices if each.startswith("health.paths"))
    assert f"{tmp_path}/new does not exist" in notice


@pytest.mark.parametrize(
    ("slurm", "recovery", "fix"),
    [
        ({}, {"resubmit": 0}, "set recovery.resubmit"),
        ({"allocation": "12"}, {"resubmit": 0}, "needs `slurm.allocation: new`"),
        ({"nodelist": "a"}, {}, "slurm.nodelist rules out"),
        ({}, {"checkpoint_time": "30m"}, "checkpoint_time has the workers save 30m"),
        ({"signal": "USR1@3600"}, {}, "slurm.signal has the workers save 1h"),
    ],
)
def test_an_overlap_that_cannot_work_is_refused(slurm, recovery, fix):
    recovery = {"overlap": "30m", "resubmit": 1} | recovery
    with pytest.raises(ConfigError, match=fix):
        load({"allocator": "slurm", "slurm": slurm, "recovery": recovery})


def test_an_overlap_as_long_as_the_job_is_pointed_out():
    def notices(time):
        recovery = {"overlap": "30m", "resubmit": 1}
        return load({"allocator": "slurm", "slurm": {"time": time}, "recovery": recovery}).notices

    assert notices("1h") == ()
    assert "no shorter than slurm.time" in notices("30m")[0]
