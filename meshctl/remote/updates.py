"""The request that `meshctl update` sends to the supervisor."""

from meshctl.store.revisions import Revision
from meshctl.wire import Request


class Update(Request[int], frozen=True):
    """The reply is the update's number. Asking twice for one revision starts one update."""

    revision: Revision
    all_at_once: bool = False
