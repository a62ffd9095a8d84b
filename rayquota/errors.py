"""The errors that rayquota raises. Each message names the cause and, where there is one, a cure."""


class RayquotaError(Exception):
    """The base of every rayquota error."""


class SizeError(RayquotaError, ValueError):
    """A size is mistyped, ambiguous or impossible."""


class CardError(RayquotaError):
    """A card is missing, or is of a kind that can't be held to a quota."""


class LedgerError(RayquotaError):
    """The ledger or the shim can't be used, so nothing could be enforced."""


class AdmissionError(RayquotaError):
    """A card has no room for a quota, because other quotas hold its promises."""
