"""The status of this node, or of the whole cluster."""

from __future__ import annotations

import sys

from rayquota.report import STATUS_VERSION, NodeStatus, Status, node_status


def status() -> Status:
    """Every card, quota and member: of the cluster if Ray is connected, else of this node.

    A node that can't be read has no cards, and says why in its `errors`.
    """
    if "ray" not in sys.modules or not sys.modules["ray"].is_initialized():
        return Status(version=STATUS_VERSION, nodes=[node_status()])

    from rayquota.cluster.nodes import on_every_node

    nodes = []
    for name, result in on_every_node(node_status).items():
        if isinstance(result, Exception):
            result = NodeStatus(node=name, cards=[], quotas=[], errors=[str(result)])
        result["node"] = name
        nodes.append(result)
    return Status(version=STATUS_VERSION, nodes=nodes)
