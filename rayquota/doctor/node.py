"""Examines one node: starts a probe in a small quota on each of its cards."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from rayquota import cards, ledger, records, report, simulator
from rayquota.doctor.probe import Finding
from rayquota.errors import RayquotaError
from rayquota.quota import Quota
from rayquota.sizes import GIB, MIB, format_size

_WANTED, _ENOUGH = 2 * GIB, 768 * MIB
_PROBE_SECONDS = 90

Findings = dict[str, list[Finding]]
"""By subject: the node itself, and then each card."""


def examine_node() -> Findings:
    """Check the ledger and every visible card. A node with no card has only the first entry."""
    try:
        status = report.node_status()
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        chosen = cards.resolve(visible.split(",")) if visible else cards.node_cards()
        Quota("doctor", "run", {}).close()
    except RayquotaError as error:
        return {"node": [_failure("set-up", str(error))]}

    findings = [Finding("ledger", ledger.location())]
    findings += [_failure("ledger", error) for error in status["errors"]]
    if simulator.VARIABLE in os.environ:
        findings.append(Finding("driver", "simulated: this proves nothing about real cards"))

    promised = {card["uuid"]: card["promised"] for card in status["cards"]}
    with ThreadPoolExecutor(max(len(chosen), 1)) as threads:
        results = threads.map(lambda card: _examine_card(card, promised[card.uuid]), chosen)
    subjects = (f"card {card.index}: {card.name}, {card.uuid}" for card in chosen)
    return {"node": findings, **dict(zip(subjects, results, strict=True))}


def _failure(check: str, message: str) -> Finding:
    """rayquota's errors end in their cure."""
    detail, _, cure = message.rpartition("; ")
    return Finding(check, detail or message, cure if detail else "mend that and try again")


def _examine_card(card: cards.Card, promised: int) -> list[Finding]:
    if card.unsupported:
        cure = "use whole, discrete cards; hide this one with CUDA_VISIBLE_DEVICES"
        return [Finding("card", f"it cannot have a quota: {card.unsupported}", cure)]
    limit = min(_WANTED, card.capacity - max(promised, card.used)) // MIB * MIB
    if limit < _ENOUGH:
        detail = f"only {format_size(limit)} is free and unpromised, too little to test with"
        return [Finding("room", detail, "try again when `rayquota status` shows 2 GiB to spare")]
    try:
        with Quota("doctor", "run", {card.uuid: limit}) as quota:
            quota.promise(timeout=5)
            findings = _probe({**quota.environment(os.environ), "CUDA_VISIBLE_DEVICES": card.uuid})
            if records.read(quota.path)["members"]:
                cure = "set RAYQUOTA_DIR to a folder on a local file system, such as /dev/shm"
                findings.append(Finding("exit", "the charge outlived its process", cure))
            return findings
    except RayquotaError as error:
        return [_failure("quota", str(error))]


def _probe(environ: dict[str, str]) -> list[Finding]:
    command = [sys.executable, "-c", "from rayquota.doctor.probe import main; main()"]
    cure = "check that nvidia-smi answers and that CUDA programs run here without rayquota"
    try:
        done = subprocess.run(
            command, env=environ, cwd="/", capture_output=True, text=True, timeout=_PROBE_SECONDS
        )
    except subprocess.TimeoutExpired:
        return [Finding("probe", f"the driver gave no answer in {_PROBE_SECONDS} s", cure)]
    lines = [line for line in done.stdout.splitlines() if line.startswith('["')]
    findings = [Finding(*json.loads(line)) for line in lines]
    if done.returncode:
        last_words = done.stderr.strip().rpartition("\n")[2]
        findings.append(Finding("probe", f"it ended with {done.returncode}: {last_words}", cure))
    return findings
