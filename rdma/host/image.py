"""What an image changes about a host's survey. Workers use its libraries, and not the host's."""

from collections.abc import Mapping

from msgspec import Struct
from msgspec.structs import replace

from meshctl.rdma.host import nccl
from meshctl.rdma.host.findings import finding
from meshctl.rdma.host.survey import Survey


class Image(Struct, frozen=True):
    devices: dict[str, str]  # that its libibverbs lists, with the reason if it cannot use one
    nccl: str | None  # the version
    nccl_conf: str
    env: dict[str, str]

    def settings(self, overrides: Mapping[str, str]) -> dict[str, str]:
        return {**nccl.parse_conf(self.nccl_conf), **self.env, **overrides}

    def judge(self, survey: Survey, *, required: bool) -> Survey:
        found = list(survey.findings)
        unlisted = "libibverbs is missing there, or lacks its driver"
        for device in sorted({port.device for port in survey.selected}):
            if problem := self.devices.get(device, unlisted):
                message = f"the image cannot use {device}, so NCCL would take TCP: {problem}"
                found.append(finding("image-verbs", "fail" if required else "warn", message))
        return replace(survey, findings=found, nccl=self.nccl)
