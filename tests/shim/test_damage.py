"""A ledger that can't be used gives a clear error, crashes no one and leaves no one unlimited."""

import os
import random
import shutil
import subprocess
import time
from pathlib import Path

import pytest
from harness import OOM, GiB

from rayquota import records
from rayquota.errors import LedgerError

NOT_PERMITTED = 800
RUN = ("run", "--gpu-memory", "1GiB", "--", "echo", "ran")
PRIVATE_MOUNTS = ("unshare", "--user", "--map-root-user", "--mount")


def assert_refused(done, *phrases):
    assert (done.returncode, done.stdout) == (1, ""), done.stderr
    assert "Traceback" not in done.stderr
    for phrase in phrases:
        assert str(phrase) in done.stderr


def overwrite(path, offset, data):
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(data)


DAMAGE = {
    "emptied": (lambda path: os.truncate(path, 0), "truncated or garbled"),
    "cut short": (lambda path: os.truncate(path, 8192), "truncated or garbled"),
    "zeroed": (lambda path: overwrite(path, 0, bytes(8192)), "truncated or garbled"),
    "all ones": (lambda path: overwrite(path, 200, b"\xff" * 200), "truncated or garbled"),
    "another version": (lambda path: overwrite(path, 8, b"\x63"), "layout version 99"),
}


def test_a_missing_folder_is_created_private(simulate):
    node = simulate()
    node.environ["RAYQUOTA_DIR"] = str(node.folder / "a b/c")
    assert node.cli(*RUN).stdout == "ran\n"
    assert (node.folder / "a b/c").stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize(
    ("options", "cause"), [("ro", "Read-only file system"), ("size=4k", "No space left")]
)
def test_a_read_only_or_full_folder(simulate, options, cause):
    if not shutil.which("unshare") or subprocess.run([*PRIVATE_MOUNTS, "true"]).returncode:
        pytest.skip("this kernel won't make a mount namespace")
    node = simulate()
    node.ledger.mkdir()
    script = f'mount -t tmpfs -o {options} none "$RAYQUOTA_DIR" && exec rayquota "$@"'
    done = node.run(*PRIVATE_MOUNTS, "sh", "-c", script, "sh", *RUN)
    assert_refused(done, node.ledger, cause, "RAYQUOTA_DIR")


def test_a_symlink_a_file_or_another_users_folder(simulate):
    node = simulate()
    node.ledger.symlink_to(node.folder)
    assert_refused(node.cli(*RUN), node.ledger, "symbolic link")
    node.ledger.unlink()
    node.ledger.touch()
    assert_refused(node.cli(*RUN), node.ledger, "not a folder")

    theirs = Path("/")
    if os.geteuid() == 0:
        theirs = node.folder / "theirs"
        theirs.mkdir()
        os.chown(theirs, 12345, -1)
    node.environ["RAYQUOTA_DIR"] = str(theirs)
    assert_refused(node.cli(*RUN), theirs, "belongs to user")


def test_a_folder_deleted_while_in_use(simulate):
    node = simulate()
    member = node.member()
    member("cu.plain(3 * GiB)")
    shutil.rmtree(node.ledger)
    time.sleep(0.02)  # the file is checked once per tick of the kernel's clock

    assert member("code(cu.plain, 2 * GiB), code(cu.plain, GiB)") == (OOM, 0)
    assert member("code(cu.use, 1)") == NOT_PERMITTED
    assert "keeps its limit" in member.stderr
    late = node.join(member, context=False)
    assert late("code(cu.use)") == NOT_PERMITTED
    assert f"cannot open the ledger file {member.path}" in late.stderr


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_file_damaged_while_in_use(simulate, kind):
    damage, cause = DAMAGE[kind]
    node = simulate()
    member, neighbour = node.member(), node.member()
    member("release = cu.plain(GiB)")
    damage(member.path)
    time.sleep(0.02)

    assert member("[code(getattr(cu, f), 2 * MiB) for f in cu.FAMILIES]") == [NOT_PERMITTED] * 8
    assert member("code(release)") == 0
    late = node.join(member, context=False)
    assert late("code(cu.use)") == NOT_PERMITTED
    for stderr in member.stderr, late.stderr, node.status()["errors"][0]:
        assert member.path in stderr
        assert cause in stderr
    assert neighbour("code(cu.plain, 4 * GiB), code(cu.plain, 1)") == (0, OOM)


def test_promises_of_another_layout_version_are_not_guessed_at(simulate):
    node = simulate()
    member = node.member()
    DAMAGE["another version"][0](member.path)
    newcomer = node.member(context=False)
    assert newcomer("code(cu.use)") == NOT_PERMITTED
    assert "layout version 99" in newcomer.stderr
    member.kill()
    assert newcomer("code(cu.use)") == 0


def test_fuzzing_the_reader_and_a_joiner(simulate):
    node, chance = simulate(), random.Random(3)
    member = node.member(name="fuzzed ☃")
    member("cu.plain(GiB); code(cu.plain, 4 * GiB)")
    original = Path(member.path).read_bytes()
    written = [offset for offset, byte in enumerate(original[:65536]) if byte]
    copy, joiner = node.ledger / "copy.quota", node.process(preload=True)
    joiner("from rayquota import errors, quota, records")
    join = """
        try:
            quota._bind(path, None)
            outcome = [card["limit"] for card in records.read(path)["cards"]]
        except errors.LedgerError:
            outcome = "refused"
        quota.leave()
        outcome
    """
    outcomes = []
    copy.write_bytes(original)
    for _ in range(1500):
        garbled = bytearray(original[:65536])
        for _ in range(chance.choice([1, 1, 3, 20])):
            offset = chance.choice(written) + chance.randrange(8)
            garbled[offset : offset + 8] = chance.choice(
                [b"\xff" * 8, bytes(8), chance.randbytes(8)]
            )
        overwrite(copy, 0, garbled)
        try:
            assert records.read(str(copy))["members"] == []
        except LedgerError as error:
            assert "copy.quota" in str(error)
        outcomes.append(joiner(join, path=str(copy)))
    assert "refused" in outcomes
    limits = {limit for outcome in outcomes if outcome != "refused" for limit in outcome}
    assert limits == {4 * GiB}
