"""Verbs through the system's libibverbs.so.1, for the many hosts whose Python has no pyverbs."""

import ctypes
import errno
import ipaddress
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint8, c_uint64, c_void_p
from typing import Any

from meshctl.rdma.verbs import interface
from meshctl.rdma.verbs import structs as c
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

NAME = "ctypes"

_lib = ctypes.CDLL("libibverbs.so.1", use_errno=True)
_ptr = c_void_p
# The result's type, then the arguments' types, of each ibv_* function.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "get_device_list": (POINTER(_ptr), POINTER(c_int)),
    "free_device_list": (None, _ptr),
    "get_device_name": (c_char_p, _ptr),
    "open_device": (POINTER(c.ibv_context), _ptr),
    "close_device": (c_int, _ptr),
    "query_device": (c_int, _ptr, _ptr),
    "query_port": (c_int, _ptr, c_uint8, _ptr),
    "alloc_pd": (_ptr, _ptr),
    "dealloc_pd": (c_int, _ptr),
    "reg_mr": (POINTER(c.ibv_mr), _ptr, _ptr, c_size_t, c_int),
    "reg_mr_iova2": (POINTER(c.ibv_mr), _ptr, _ptr, c_size_t, c_uint64, c_int),
    "reg_dmabuf_mr": (POINTER(c.ibv_mr), _ptr, c_uint64, c_size_t, c_uint64, c_int, c_int),
    "dereg_mr": (c_int, _ptr),
    "create_cq": (_ptr, _ptr, c_int, _ptr, _ptr, c_int),
    "destroy_cq": (c_int, _ptr),
    "create_qp": (POINTER(c.ibv_qp), _ptr, _ptr),
    "modify_qp": (c_int, _ptr, _ptr, c_int),
    "destroy_qp": (c_int, _ptr),
    "create_ah": (_ptr, _ptr, _ptr),
    "destroy_ah": (c_int, _ptr),
}
for _name, (_result, *_arguments) in _SIGNATURES.items():
    if _function := getattr(_lib, f"ibv_{_name}", None):  # dma-buf came with rdma-core 34
        _function.restype, _function.argtypes = _result, _arguments


def _check_pointer(operation: Operation, pointer: Any, device: str | None = None) -> Any:
    if not pointer:
        raise VerbsError(operation, ctypes.get_errno() or errno.EIO, device)
    return pointer


def _check_status(operation: Operation, status: int) -> None:
    if status:
        raise VerbsError(operation, status if status > 0 else ctypes.get_errno())


def _address(route: Route) -> c.ibv_ah_attr:
    address = c.ibv_ah_attr(dlid=route.lid, sl=route.service_level, port_num=route.port)
    if route.gid is not None:
        address.is_global = 1
        address.grh = c.ibv_global_route(
            dgid=(c_uint64 * 2).from_buffer_copy(ipaddress.IPv6Address(route.gid).packed),
            sgid_index=route.gid_index,
            hop_limit=interface.HOP_LIMIT,
            traffic_class=route.traffic_class,
        )
    return address


class CtypesQueuePair:
    def __init__(self, context: Any, domain: int, kind: int, depth: int) -> None:
        self._domain, self._ops, self._address_handle = domain, context.contents.ops, None
        entries = 2 * depth  # sends and receives share the completion queue
        self._cq = _check_pointer(
            Operation.CREATE_CQ, _lib.ibv_create_cq(context, entries, None, None, 0)
        )
        limits = c.ibv_qp_cap(max_send_wr=depth, max_recv_wr=depth, max_send_sge=1, max_recv_sge=1)
        wanted = c.ibv_qp_init_attr(send_cq=self._cq, recv_cq=self._cq, cap=limits, qp_type=kind)
        try:
            self._qp = _check_pointer(
                Operation.CREATE_QP, _lib.ibv_create_qp(domain, byref(wanted))
            )
        except VerbsError:
            _lib.ibv_destroy_cq(self._cq)
            raise
        self.number: int = self._qp.contents.qp_num
        # The provider copies a request as it is posted, so one set of structures serves them all.
        self._sge = c.ibv_sge()
        self._request = c.ibv_send_wr(
            sg_list=ctypes.pointer(self._sge), num_sge=1, send_flags=interface.SIGNALED
        )
        self._rejected = c_void_p()
        self._completions = (c.ibv_wc * interface.POLL_BATCH)()

    def modify(self, mask: int, fields: Mapping[str, int], route: Route | None = None) -> None:
        attributes = c.ibv_qp_attr(**fields)
        if route:
            attributes.ah_attr = _address(route)
        _check_status(Operation.CONNECT_QP, _lib.ibv_modify_qp(self._qp, byref(attributes), mask))

    def set_destination(self, route: Route, number: int, qkey: int) -> None:
        handle = _lib.ibv_create_ah(self._domain, byref(_address(route)))
        self._address_handle = _check_pointer(Operation.CONNECT_QP, handle)
        target = self._request.wr.ud
        target.ah, target.remote_qpn, target.remote_qkey = self._address_handle, number, qkey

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
        sge, request = self._sge, self._request
        sge.addr, sge.length, sge.lkey = address, length, lkey
        request.wr_id, request.opcode = wr_id, opcode
        if self._address_handle is None:
            target = request.wr.rdma
            target.remote_addr, target.rkey = remote, rkey
        _check_status(
            Operation.POST_SEND,
            self._ops.post_send(self._qp, byref(request), byref(self._rejected)),
        )

    def post_receive(self, wr_id: int, address: int, length: int, lkey: int) -> None:
        sge = c.ibv_sge(address, length, lkey)
        request = c.ibv_recv_wr(wr_id=wr_id, sg_list=ctypes.pointer(sge), num_sge=1)
        _check_status(
            Operation.POST_RECEIVE,
            self._ops.post_recv(self._qp, byref(request), byref(self._rejected)),
        )

    def poll(self) -> list[Completion]:
        count = self._ops.poll_cq(self._cq, len(self._completions), self._completions)
        if count < 0:
            raise VerbsError(Operation.POLL, errno.EIO)
        return [Completion(wc.wr_id, wc.status, wc.vendor_err) for wc in self._completions[:count]]

    def close(self) -> None:
        _lib.ibv_destroy_qp(self._qp)
        if self._address_handle:
            _lib.ibv_destroy_ah(self._address_handle)
        _lib.ibv_destroy_cq(self._cq)


class CtypesDevice:
    def __init__(self, context: Any, domain: int) -> None:
        self._context, self._domain = context, domain

    def port(self, number: int) -> PortInfo:
        port, adapter = c.ibv_port_attr(), c.ibv_device_attr()
        _check_status(Operation.QUERY_PORT, _lib.ibv_query_port(self._context, number, byref(port)))
        _check_status(Operation.QUERY_PORT, _lib.ibv_query_device(self._context, byref(adapter)))
        reads = min(adapter.max_qp_rd_atom, adapter.max_qp_init_rd_atom)
        needs_grh = bool(port.flags & interface.GRH_REQUIRED)
        return PortInfo(
            port.lid, interface.mtu_bytes(port.active_mtu), port.max_msg_sz, reads, needs_grh
        )

    def register(self, address: int, length: int, access: Access) -> Region:
        if access is not Access.ALL_RELAXED:
            region = _lib.ibv_reg_mr(self._domain, address, length, access)
        elif hasattr(_lib, "ibv_reg_mr_iova2"):  # which drops the flag if the kernel is too old
            region = _lib.ibv_reg_mr_iova2(self._domain, address, length, address, access)
        else:
            raise VerbsError(Operation.REGISTER_MEMORY, errno.EOPNOTSUPP)
        return _region(_check_pointer(Operation.REGISTER_MEMORY, region))

    def register_dmabuf(self, fd: int, address: int, length: int, access: Access) -> Region:
        if not hasattr(_lib, "ibv_reg_dmabuf_mr"):
            raise VerbsError(Operation.REGISTER_DMABUF, errno.EOPNOTSUPP)
        region = _lib.ibv_reg_dmabuf_mr(self._domain, 0, length, address, fd, access)
        return _region(_check_pointer(Operation.REGISTER_DMABUF, region))

    def queue_pair(self, kind: int, depth: int) -> CtypesQueuePair:
        return CtypesQueuePair(self._context, self._domain, kind, depth)

    def close(self) -> None:
        _lib.ibv_dealloc_pd(self._domain)
        _lib.ibv_close_device(self._context)


def _region(pointer: Any) -> Region:
    return Region(pointer.contents.lkey, pointer.contents.rkey, lambda: _lib.ibv_dereg_mr(pointer))


@contextmanager
def _listed() -> Iterator[dict[str, int]]:
    count = c_int()
    found = _check_pointer(Operation.LIST_DEVICES, _lib.ibv_get_device_list(byref(count)))
    try:
        yield {_lib.ibv_get_device_name(entry).decode(): entry for entry in found[: count.value]}
    finally:
        _lib.ibv_free_device_list(found)


def devices() -> list[str]:
    with _listed() as found:
        return list(found)


def open(name: str) -> CtypesDevice:
    with _listed() as found:
        if name not in found:
            raise VerbsError(Operation.OPEN_DEVICE, errno.ENODEV, name)
        context = _check_pointer(Operation.OPEN_DEVICE, _lib.ibv_open_device(found[name]), name)
    domain = _check_pointer(Operation.OPEN_DEVICE, _lib.ibv_alloc_pd(context), name)
    return CtypesDevice(context, domain)
