"""Running a check on live hosts. What its evidence means is decided in `rdma.analysis`."""
