"""Why a program ran out of GPU memory, from the ledger's refusals and its framework's errors."""
