"""Verbs through pyverbs, rdma-core's own binding. No other module imports it."""

import errno
import importlib.util
import logging
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from meshctl.rdma.verbs import interface
from meshctl.rdma.verbs.interface import (
    Access,
    Completion,
    Opcode,
    Operation,
    PortInfo,
    Region,
    Route,
    VerbsError,
)

NAME = "pyverbs"
_NO_ERRNO = -1  # the code of pyverbs' own errors, such as for a device that it cannot find


def _adopt_system_package() -> None:
    """Let a venv use the distribution's pyverbs, but none of its other packages."""
    version = sysconfig.get_python_version()
    folders = [f"/usr/{lib}/python{version}/site-packages" for lib in ("lib64", "lib")]
    for folder in ("/usr/lib/python3/dist-packages", *folders):
        package = Path(folder, "pyverbs")
        if (package / f"device{sysconfig.get_config_var('EXT_SUFFIX')}").exists():
            spec = importlib.util.spec_from_file_location("pyverbs", package / "__init__.py")
            assert spec and spec.loader
            sys.modules["pyverbs"] = module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
            return


@contextmanager
def _root_logger_kept() -> Iterator[None]:
    """pyverbs calls logging.basicConfig on import, which does nothing once there is a handler."""
    placeholder = logging.NullHandler()
    logging.root.addHandler(placeholder)
    try:
        yield
    finally:
        logging.root.removeHandler(placeholder)


if importlib.util.find_spec("pyverbs") is None:
    _adopt_system_package()

with _root_logger_kept():
    from pyverbs import addr, cq, device, mr, pd, qp, wr
    from pyverbs.pyverbs_error import PyverbsError


def _error(operation: Operation, error: Any, device_name: str | None = None) -> VerbsError:
    number = errno.ENODEV if error.error_code == _NO_ERRNO else abs(error.error_code)
    return VerbsError(operation, number, device_name)


@contextmanager
def _trying(operation: Operation, device_name: str | None = None) -> Iterator[None]:
    try:
        yield
    except PyverbsError as error:
        raise _error(operation, error, device_name) from None


def _address(route: Route) -> Any:
    path = {"dlid": route.lid, "sl": route.service_level, "port_num": route.port}
    if route.gid is None:
        return addr.AHAttr(**path)
    header = addr.GlobalRoute(
        dgid=addr.GID(route.gid),
        sgid_index=route.gid_index,
        hop_limit=interface.HOP_LIMIT,
        traffic_class=route.traffic_class,
    )
    return addr.AHAttr(is_global=1, gr=header, **path)


class PyverbsQueuePair:
    def __init__(self, context: Any, domain: Any, kind: int, depth: int) -> None:
        self._domain = domain
        self._target: tuple[Any, int, int] | None = None
        with _trying(Operation.CREATE_CQ):
            self._cq = cq.CQ(context, 2 * depth)  # sends and receives share it
        try:
            limits = qp.QPCap(max_send_wr=depth, max_recv_wr=depth)
            wanted = qp.QPInitAttr(qp_type=kind, scq=self._cq, rcq=self._cq, cap=limits)
            self._qp = qp.QP(domain, wanted)
        except PyverbsError as error:
            self._cq.close()
            raise _error(Operation.CREATE_QP, error) from None
        self.number: int = self._qp.qp_num

    def modify(self, mask: int, fields: Mapping[str, int], route: Route | None = None) -> None:
        attributes = qp.QPAttr()
        for name, value in fields.items():
            setattr(attributes, name, value)
        if route:
            attributes.ah_attr = _address(route)
        with _trying(Operation.CONNECT_QP):
            self._qp.modify(attributes, mask)

    def set_destination(self, route: Route, number: int, qkey: int) -> None:
        with _trying(Operation.CONNECT_QP):
            self._target = (addr.AH(self._domain, attr=_address(route)), number, qkey)

    def post(
        self,
        opcode: Opcode,
        wr_id: int,
        address: int,
        length: int,
        lkey: int,
        remote: int = 0,
        rkey: int = 0,
    ) -> None:
        request = wr.SendWR(wr_id, opcode=opcode, num_sge=1, sg=[wr.SGE(address, length, lkey)])
        if self._target:
            request.set_wr_ud(*self._target)
        else:
            request.set_wr_rdma(rkey, remote)
        try:
            self._qp.post_send(request)
        except PyverbsError as error:
            raise _error(Operation.POST_SEND, error) from None

    def post_receive(self, wr_id: int, address: int, length: int, lkey: int) -> None:
        with _trying(Operation.POST_RECEIVE):
            self._qp.post_recv(wr.RecvWR(wr_id, num_sge=1, sg=[wr.SGE(address, length, lkey)]))

    def poll(self) -> list[Completion]:
        _, found = self._cq.poll(interface.POLL_BATCH)
        return [Completion(wc.wr_id, int(wc.status), wc.vendor_err) for wc in found]

    def close(self) -> None:
        self._qp.close()
        if self._target:
            self._target[0].close()
        self._cq.close()


class PyverbsDevice:
    def __init__(self, context: Any, domain: Any) -> None:
        self._context, self._domain = context, domain

    def port(self, number: int) -> PortInfo:
        with _trying(Operation.QUERY_PORT):
            port, adapter = self._context.query_port(number), self._context.query_device()
        reads = min(adapter.max_qp_rd_atom, adapter.max_qp_init_rd_atom)
        needs_grh = bool(port.flags & interface.GRH_REQUIRED)
        return PortInfo(
            port.lid, interface.mtu_bytes(int(port.active_mtu)), port.max_msg_sz, reads, needs_grh
        )

    def register(self, address: int, length: int, access: Access) -> Region:
        with _trying(Operation.REGISTER_MEMORY):
            region = mr.MR(self._domain, length, int(access), address=address)
        return Region(region.lkey, region.rkey, region.close)

    def register_dmabuf(self, fd: int, address: int, length: int, access: Access) -> Region:
        # pyverbs ties a dma-buf's address to its offset, so it serves only the capability test.
        if address:
            raise VerbsError(Operation.REGISTER_DMABUF, errno.EOPNOTSUPP)
        with _trying(Operation.REGISTER_DMABUF):
            region = mr.DmaBufMR(self._domain, length, int(access), dmabuf=fd, offset=0)
        return Region(region.lkey, region.rkey, region.close)

    def queue_pair(self, kind: int, depth: int) -> PyverbsQueuePair:
        return PyverbsQueuePair(self._context, self._domain, kind, depth)

    def close(self) -> None:
        self._context.close()


def devices() -> list[str]:
    with _trying(Operation.LIST_DEVICES):
        return [found.name.decode() for found in device.get_device_list()]


def open(name: str) -> PyverbsDevice:
    with _trying(Operation.OPEN_DEVICE, name):
        context = device.Context(name=name)
        return PyverbsDevice(context, pd.PD(context))
