"""The C structures of <infiniband/verbs.h> that the ctypes binding touches, under their C names.

One that libibverbs allocates is declared only as far as we read it. A test compiles the header
and compares every offset.
"""

from ctypes import (
    CFUNCTYPE,
    POINTER,
    Structure,
    Union,
    c_int,
    c_size_t,
    c_uint8,
    c_uint16,
    c_uint32,
    c_uint64,
    c_void_p,
)
from typing import Any


def _all(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


def _padding(kind: Any, count: int, name: str = "_rest") -> tuple[str, Any]:
    return name, kind * count


class ibv_context_ops(Structure):
    """Posting and polling are inline functions in C, which call through this table."""

    _fields_ = (
        _padding(c_void_p, 11, "_before"),
        ("poll_cq", CFUNCTYPE(c_int, c_void_p, c_int, c_void_p)),
        _padding(c_void_p, 13, "_between"),
        *_all(CFUNCTYPE(c_int, c_void_p, c_void_p, c_void_p), "post_send post_recv"),
        _padding(c_void_p, 5),
    )


class ibv_context(Structure):
    _fields_ = (("device", c_void_p), ("ops", ibv_context_ops))


class ibv_device_attr(Structure):
    _fields_ = (
        _padding(c_uint64, 18, "_before"),
        *_all(c_int, "max_qp_rd_atom max_ee_rd_atom max_res_rd_atom max_qp_init_rd_atom"),
        _padding(c_uint64, 9),
    )


class ibv_port_attr(Structure):
    _fields_ = (
        *_all(c_int, "state max_mtu active_mtu gid_tbl_len"),
        *_all(c_uint32, "port_cap_flags max_msg_sz bad_pkey_cntr qkey_viol_cntr"),
        *_all(c_uint16, "pkey_tbl_len lid sm_lid"),
        _padding(c_uint8, 9, "_between"),
        ("flags", c_uint8),
        _padding(c_uint32, 8),  # newer releases add fields
    )


class ibv_mr(Structure):
    _fields_ = (
        *_all(c_void_p, "context pd addr"),
        ("length", c_size_t),
        *_all(c_uint32, "handle lkey rkey"),
    )


class ibv_qp(Structure):
    _fields_ = (
        *_all(c_void_p, "context qp_context pd send_cq recv_cq srq"),
        *_all(c_uint32, "handle qp_num"),
    )


class ibv_qp_cap(Structure):
    _fields_ = tuple(
        _all(c_uint32, "max_send_wr max_recv_wr max_send_sge max_recv_sge max_inline_data")
    )


class ibv_qp_init_attr(Structure):
    _fields_ = (
        *_all(c_void_p, "qp_context send_cq recv_cq srq"),
        ("cap", ibv_qp_cap),
        *_all(c_int, "qp_type sq_sig_all"),
    )


class ibv_global_route(Structure):
    _fields_ = (
        ("dgid", c_uint64 * 2),
        ("flow_label", c_uint32),
        *_all(c_uint8, "sgid_index hop_limit traffic_class"),
    )


class ibv_ah_attr(Structure):
    _fields_ = (
        ("grh", ibv_global_route),
        ("dlid", c_uint16),
        *_all(c_uint8, "sl src_path_bits static_rate is_global port_num"),
    )


class ibv_qp_attr(Structure):
    _fields_ = (
        *_all(c_int, "qp_state cur_qp_state path_mtu path_mig_state"),
        *_all(c_uint32, "qkey rq_psn sq_psn dest_qp_num qp_access_flags"),
        ("cap", ibv_qp_cap),
        *_all(ibv_ah_attr, "ah_attr alt_ah_attr"),
        *_all(c_uint16, "pkey_index alt_pkey_index"),
        *_all(c_uint8, "en_sqd_async_notify sq_draining max_rd_atomic max_dest_rd_atomic"),
        *_all(c_uint8, "min_rnr_timer port_num timeout retry_cnt rnr_retry"),
        *_all(c_uint8, "alt_port_num alt_timeout"),
        ("rate_limit", c_uint32),
    )


class ibv_sge(Structure):
    _fields_ = (("addr", c_uint64), *_all(c_uint32, "length lkey"))


class _Rdma(Structure):
    _fields_ = (("remote_addr", c_uint64), ("rkey", c_uint32))


class _Datagram(Structure):
    _fields_ = (("ah", c_void_p), *_all(c_uint32, "remote_qpn remote_qkey"))


class _Target(Union):
    _fields_ = (("rdma", _Rdma), ("ud", _Datagram), _padding(c_uint64, 4))


_REQUEST = (
    ("wr_id", c_uint64),
    ("next", c_void_p),
    ("sg_list", POINTER(ibv_sge)),
    ("num_sge", c_int),
)


class ibv_recv_wr(Structure):
    _fields_ = _REQUEST


class ibv_send_wr(Structure):
    _fields_ = (
        *_REQUEST,
        *_all(c_uint32, "opcode send_flags imm_data"),
        ("wr", _Target),
        _padding(c_uint64, 7),
    )


class ibv_wc(Structure):
    _fields_ = (
        ("wr_id", c_uint64),
        *_all(c_uint32, "status opcode vendor_err"),
        _padding(c_uint32, 7),
    )
