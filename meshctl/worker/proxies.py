"""Keeping a site's web proxy away from the traffic between a run's hosts."""

from collections.abc import Iterable, Mapping

_PROXIES = ("http_proxy", "https_proxy", "all_proxy", "grpc_proxy")
_MAX_HOSTS = 2048  # a variable may have 128 KiB


def bypassing(hosts: Iterable[str], env: Mapping[str, str]) -> dict[str, str]:
    """The change to `env` that exempts `hosts`. There is none if it sets no proxy."""
    if not any(env.get(name) or env.get(name.upper()) for name in _PROXIES):
        return {}
    given = [host for name in ("no_proxy", "NO_PROXY") for host in env.get(name, "").split(",")]
    if "*" in given:
        return {}
    ours = ["localhost", "127.0.0.1", *list(hosts)[:_MAX_HOSTS]]
    listed = ",".join(dict.fromkeys(filter(None, [*given, *ours])))
    return {"no_proxy": listed, "NO_PROXY": listed}
