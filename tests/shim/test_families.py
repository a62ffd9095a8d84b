"""Every way to take memory is charged as the driver takes it, and refused at the limit."""

import pytest
from harness import OOM, GiB, KiB, MiB

from rayquota.doctor.driver import Driver

families = pytest.mark.parametrize("family", Driver.FAMILIES)


@families
@pytest.mark.one_card
def test_a_family_is_refused_at_the_limit_and_works_again_after_a_free(node, family):
    member = node.member(4 * GiB)
    member("take = getattr(cu, family); release = take(2 * GiB)", family=family)
    held = member.used()
    assert 2 * GiB <= held < 3 * GiB

    assert member("code(take, 2 * GiB + 64 * MiB)") == OOM
    assert member.used() == pytest.approx(held, abs=0 if node.simulator else 32 * MiB)
    refusal = member.record()["refusals"][-1]
    assert (refusal["cause"], refusal["pid"], refusal["uuid"]) == ("quota", member.pid, *node.uuids)

    member("release()")
    assert member.used() < 1 * GiB
    assert member("code(take, 2 * GiB + 64 * MiB)") == 0


@families
def test_a_family_can_fill_the_quota_exactly_and_never_passes_it(simulate, family):
    node = simulate()
    member = node.member(4 * GiB)
    member("held = [getattr(cu, family)(1 * GiB) for _ in range(4)]", family=family)
    assert member.used() == node.simulator.used(0) == 4 * GiB
    for other in Driver.FAMILIES:
        assert member("code(getattr(cu, other), 2 * MiB)", other=other) == OOM
    assert node.simulator.peak(0) == member.card()["peak"] == 4 * GiB
    member("for release in held: release()")
    assert member.used() == node.simulator.used(0) == 0


@families
def test_the_drivers_own_refusal_passes_through_as_the_cards(simulate, family):
    node = simulate()
    node.simulator.add_stranger(0, 15 * GiB, pid=1)
    member = node.member(4 * GiB)
    assert member("code(getattr(cu, family), 2 * GiB)", family=family) == OOM
    (refusal,) = member.record()["refusals"]
    assert (refusal["cause"], refusal["card_free"], refusal["managed"]) == ("card", 1 * GiB, 0)
    assert member.used() == member.card()["peak"] == 0


@pytest.mark.parametrize("call", ["cuMemAlloc_v2", "cuMemAllocManaged", "cuMemAllocAsync"])
@pytest.mark.parametrize("size", [2**64 - 1, 2**64 - 2 * MiB, 2**63])
def test_an_absurd_size_is_out_of_memory(simulate, call, size):
    member = simulate().member()
    last = 1 if call == "cuMemAllocManaged" else None
    assert member("code(cu.get, call, size, last)", call=call, size=size, last=last) == OOM
    assert member("cu.memory()") == (4 * GiB, 4 * GiB)


@pytest.mark.parametrize("page", [2 * MiB, 512 * KiB])
def test_small_allocations_are_charged_by_the_page(simulate, page):
    node = simulate(page_size=page)
    member = node.member()
    member("held = [cu.plain(size) for size in [1, 513, 100 * KiB, MiB, MiB + 1, 3 * MiB] * 20]")
    assert member.used() == node.simulator.used(0)
    member("for release in held[::2]: release()")
    assert member.used() == node.simulator.used(0)
    member("for release in held[1::2]: release()")
    assert member.used() == node.simulator.used(0) == 0


def test_a_full_quota_still_packs_small_allocations_into_its_last_page(simulate):
    node = simulate()
    member = node.member(64 * MiB)
    member("cu.plain(62 * MiB)")
    assert member("[code(cu.plain, 128 * KiB) for _ in range(17)]") == [0] * 16 + [OOM]
    assert node.simulator.peak(0) == 64 * MiB


def test_a_page_taken_against_expectation_is_given_back_and_refused(simulate):
    node = simulate()
    member = node.member(2 * MiB)
    member("held = [cu.plain(512 * KiB) for _ in range(4)]; held[0](); held[2]()")
    assert member("code(cu.plain, 1 * MiB)") == OOM
    assert member.used() == member.card()["peak"] == node.simulator.used(0) == 2 * MiB


def test_a_failed_free_keeps_the_charge(simulate):
    node = simulate()
    member = node.member()
    member("""
        release = cu.plain(GiB)
        stream = cu.get("cuStreamCreate", 1)
        cu.cuStreamBeginCapture_v2(stream, 0)
    """)
    assert member("code(release)") != 0
    assert member.used() == 1 * GiB
    member("code(cu.cuStreamEndCapture, stream, byref(c_uint64())); release()")
    assert member.used() == 0


def test_host_memory_and_ipc_cost_nothing(simulate):
    node = simulate()
    exporter, importer = node.member(), node.member(64 * MiB)
    handle = exporter("""
        handle = ctypes.create_string_buffer(64)
        cu.cuIpcGetMemHandle(handle, cu.get("cuMemAlloc_v2", GiB))
        handle.raw
    """)
    importer(
        """
        class Handle(ctypes.Structure):
            _fields_ = [("bytes", ctypes.c_ubyte * 64)]
        cu.plain(64 * MiB)
        cu.cuIpcCloseMemHandle(cu.get("cuIpcOpenMemHandle_v2", Handle.from_buffer_copy(raw), 1))
        cu.get("cuMemHostAlloc", 128 * MiB, 0)
        """,
        raw=handle,
    )
    assert (exporter.used(), importer.used()) == (1 * GiB, 64 * MiB)


def test_observing_refuses_nothing_and_keeps_the_peak(simulate):
    node = simulate()
    member = node.member(None)
    member("cu.plain(15 * GiB)(); cu.plain(GiB)")
    assert member("code(cu.plain, 2**63), cu.memory()") == (OOM, (15 * GiB, 16 * GiB))
    assert (member.used(), member.card()["peak"]) == (1 * GiB, 15 * GiB)
    assert [refusal["cause"] for refusal in member.record()["refusals"]] == ["card"]


def test_a_retry_that_succeeds_is_marked_as_recovered(simulate):
    member = simulate().member()
    member("release = cu.plain(3 * GiB); code(cu.plain, 2 * GiB); release(); cu.plain(2 * GiB)")
    member("code(cu.plain, 3 * GiB); cu.plain(MiB)")
    assert [bool(r["recovered"]) for r in member.record()["refusals"]] == [True, False]
