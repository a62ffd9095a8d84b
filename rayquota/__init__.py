"""GPU memory quotas in bytes for Ray actors, groups of ranks, or any command.

Names are imported on first use, so that only a program that uses Ray pays for importing it.
"""

from importlib import import_module as _import_module

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rayquota import testing
    from rayquota.cluster.decorator import remote
    from rayquota.cluster.environment import runtime_env
    from rayquota.cluster.groups import Group, group
    from rayquota.cluster.placement import options
    from rayquota.cluster.status import status
    from rayquota.errors import AdmissionError, CardError, LedgerError, RayquotaError, SizeError
    from rayquota.report import usage
else:

    def __getattr__(name):
        if name == "testing":
            return _import_module("rayquota.testing")
        if name not in _HOMES:
            raise AttributeError(f"module 'rayquota' has no attribute {name!r}")
        globals()[name] = getattr(_import_module(f"rayquota.{_HOMES[name]}"), name)
        return globals()[name]

    def __dir__():
        return __all__


_HOMES = {
    "AdmissionError": "errors",
    "CardError": "errors",
    "Group": "cluster.groups",
    "LedgerError": "errors",
    "RayquotaError": "errors",
    "SizeError": "errors",
    "group": "cluster.groups",
    "options": "cluster.placement",
    "remote": "cluster.decorator",
    "runtime_env": "cluster.environment",
    "status": "cluster.status",
    "usage": "report",
}

__all__ = [
    "AdmissionError",
    "CardError",
    "Group",
    "LedgerError",
    "RayquotaError",
    "SizeError",
    "group",
    "options",
    "remote",
    "runtime_env",
    "status",
    "testing",
    "usage",
]
