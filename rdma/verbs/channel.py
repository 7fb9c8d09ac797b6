"""One end of a connection: a queue pair taken through INIT, RTR and RTS."""

import secrets
import time

from msgspec import Struct

from meshctl.rdma.verbs import interface, subnets
from meshctl.rdma.verbs.interface import Access, Completion, Device, Route

_INIT, _RTR, _RTS = 1, 2, 3  # `enum ibv_qp_state`: initialised, ready to receive, ready to send
_QKEY = 0x6D657368  # "mesh"; any key will do that both ends of a datagram share
_ADDRESS_VECTOR = 1 << 7  # IBV_QP_AV
# The bit of `enum ibv_qp_attr_mask` for each member of `struct ibv_qp_attr`.
_MASKS = {
    "qp_state": 1 << 0,
    "qp_access_flags": 1 << 3,
    "pkey_index": 1 << 4,
    "port_num": 1 << 5,
    "qkey": 1 << 6,
    "path_mtu": 1 << 8,
    "timeout": 1 << 9,
    "retry_cnt": 1 << 10,
    "rnr_retry": 1 << 11,
    "rq_psn": 1 << 12,
    "max_rd_atomic": 1 << 13,
    "min_rnr_timer": 1 << 15,
    "sq_psn": 1 << 16,
    "max_dest_rd_atomic": 1 << 17,
    "dest_qp_num": 1 << 20,
}
_MAX_READS = 16  # in flight on one queue pair; no caller posts more
_PSN_BITS = 23  # of the 24 in a packet sequence number, so that the first is far from wrapping
_MIN_RNR_TIMER = 12  # the code for 0.64 ms, which a sender waits if the receiver is not ready
_RNR_RETRIES = 3  # 7 would mean for ever

SPIN_SECONDS = 200e-6  # of polling without sleep, since a sleep would outlast a healthy reply
_SLEEP_FRACTION = 1 / 8  # of the time waited so far, which bounds the error in a measured time
_MAX_SLEEP_SECONDS = 0.002


class LocalPort(Struct, frozen=True):
    """A port, and how to send from it. The defaults are NCCL's."""

    device: str
    port: int
    gid_index: int
    gid: str | None
    ethernet: bool
    pkey_index: int = 0
    service_level: int = 0
    traffic_class: int = 0

    def route_to(self, peer: "QueuePairAddress", *, needs_grh: bool) -> Route:
        """Within an InfiniBand subnet a LID is enough. Across routers, the peer's FLID leads."""
        routed = not self.ethernet and subnets.subnet_id(self.gid) != subnets.subnet_id(peer.gid)
        lid = peer.lid
        if routed:
            lid = subnets.flid(peer.gid) or peer.lid
        gid = peer.gid if self.ethernet or needs_grh or routed else None
        return Route(self.port, lid, self.service_level, gid, self.gid_index, self.traffic_class)


class QueuePairAddress(Struct, frozen=True):
    """What the other end needs to know to connect to a queue pair."""

    number: int
    psn: int  # its first packet sequence number
    lid: int
    gid: str | None
    mtu: int
    max_reads: int


class Channel:
    def __init__(
        self, device: Device, local: LocalPort, depth: int, *, datagrams: bool = False
    ) -> None:
        self._local, self._datagrams = local, datagrams
        self.info = info = device.port(local.port)
        self.qp = device.queue_pair(interface.QP_UD if datagrams else interface.QP_RC, depth)
        reads = max(1, min(_MAX_READS, info.max_reads))
        psn = secrets.randbits(_PSN_BITS)
        self.endpoint = QueuePairAddress(self.qp.number, psn, info.lid, local.gid, info.mtu, reads)
        self.mtu = info.mtu

    def connect(self, peer: QueuePairAddress, *, timeout: int, retries: int) -> None:
        """Each try lasts 4.096 us * 2**timeout. Keep `retries` under 7, which can mean for ever."""
        own, local = self.endpoint, self._local
        self.mtu = min(own.mtu, peer.mtu)
        reads = min(own.max_reads, peer.max_reads)
        route = local.route_to(peer, needs_grh=self.info.needs_grh)
        entry = {"qkey": _QKEY} if self._datagrams else {"qp_access_flags": int(Access.ALL)}
        self._transition(_INIT, None, pkey_index=local.pkey_index, port_num=local.port, **entry)
        if self._datagrams:
            self._transition(_RTR)
            self._transition(_RTS, sq_psn=own.psn)
            self.qp.set_destination(route, peer.number, _QKEY)
            return
        self._transition(
            _RTR,
            route=route,
            path_mtu=interface.mtu_code(self.mtu),
            dest_qp_num=peer.number,
            rq_psn=peer.psn,
            max_dest_rd_atomic=reads,
            min_rnr_timer=_MIN_RNR_TIMER,
        )
        self._transition(
            _RTS,
            sq_psn=own.psn,
            timeout=timeout,
            retry_cnt=retries,
            rnr_retry=_RNR_RETRIES,
            max_rd_atomic=reads,
        )

    def wait(self, seconds: float) -> list[Completion]:
        """The next completions, or none after `seconds`. It spins only while they come fast."""
        start = time.perf_counter()
        while True:
            if found := self.qp.poll():
                return found
            waited = time.perf_counter() - start
            if waited > seconds:
                return []
            if waited > SPIN_SECONDS:
                time.sleep(min(waited * _SLEEP_FRACTION, _MAX_SLEEP_SECONDS))

    def _transition(self, state: int, route: Route | None = None, **fields: int) -> None:
        fields["qp_state"] = state
        mask = sum(_MASKS[name] for name in fields)
        if route:
            mask |= _ADDRESS_VECTOR
        self.qp.modify(mask, fields, route)
