"""VMM memory is charged where its properties put it, for as long as anything refers to it."""

import pytest
from harness import OOM, GiB, MiB

PRELUDE = """
    def create(size, location=(1, 0), exportable=0):
        return cu.get("cuMemCreate", size, struct(1, exportable, *location), 0)
    def export(handle):
        return cu.get("cuMemExportToShareableHandle", handle, 1, 0)
    base = cu.get("cuMemAddressReserve", 8 * GiB, 0, 0, 0)
"""


@pytest.fixture
def steps(simulate):
    """Runs steps, each with the GiB it should leave held, in the ledger and on the card alike."""
    node = simulate()
    member = node.member()
    member(PRELUDE)

    def run(*pairs):
        for source, held in pairs:
            member(source)
            assert member.used() == node.simulator.used(0) == held * GiB, source

    return run


def test_released_while_mapped(steps):
    steps(
        ("h = create(GiB); cu.cuMemMap(base, GiB, 0, h, 0)", 1),
        ("cu.cuMemMap(base + 2 * GiB, GiB, 0, h, 0); cu.cuMemRelease(h)", 1),
        ("cu.cuMemUnmap(base, GiB)", 1),
        ("cu.cuMemUnmap(base + 2 * GiB, GiB)", 0),
    )


@pytest.mark.parametrize("offset", [0, 12345])
def test_each_retain_needs_its_own_release(steps, offset):
    retain = f"again = cu.get('cuMemRetainAllocationHandle', base + {offset})"
    steps(
        ("h = create(GiB); cu.cuMemMap(base, GiB, 0, h, 0)", 1),
        (f"{retain}; cu.cuMemRelease(again)", 1),
        (f"cu.cuMemRelease(h); {retain}; cu.cuMemUnmap(base, GiB)", 1),
        ("cu.cuMemRelease(again)", 0),
    )


def test_one_unmap_of_several_mappings(steps):
    steps(
        ("for i in range(3): h = create(GiB); cu.cuMemMap(base + i * GiB, GiB, 0, h, 0); "
         "cu.cuMemRelease(h)", 3),
        ("assert code(cu.cuMemUnmap, base, GiB // 2)", 3),
        ("cu.cuMemUnmap(base, 3 * GiB)", 0),
    )  # fmt: skip


def test_an_exported_descriptor_keeps_the_charge_until_it_is_closed(steps):
    steps(
        ("h = create(3 * GiB, exportable=1); fd = export(h); cu.cuMemRelease(h)", 3),
        (f"assert code(create, 3 * GiB) == {OOM}", 3),
        ("os.close(fd); reused = os.open('/dev/null', 0); h = create(2 * GiB, exportable=1)", 2),
        ("os.close(export(h)); cu.cuMemRelease(h)", 0),
    )


def test_a_closed_export_is_not_mistaken_for_a_smaller_context(simulate):
    node = simulate(context_cost=512 * MiB)
    member = node.member()
    member(PRELUDE)
    member("h = create(GiB, exportable=1); fd = export(h); cu.cuMemRelease(h); os.close(fd)")
    member("cu.cuCtxSetLimit(0, 1024)")  # after which the shim measures its overhead
    member("h = create(GiB, exportable=1); os.close(export(h)); cu.cuMemRelease(h)")
    assert member.used() == node.simulator.used(0) >= 512 * MiB


def test_importing_ones_own_export_keeps_the_charge(steps):
    steps(
        ("h = create(GiB, exportable=1); fd = export(h)", 1),
        ("again = cu.get('cuMemImportFromShareableHandle', fd, 1)", 1),
        ("os.close(fd); cu.cuMemRelease(h)", 1),
        ("cu.cuMemRelease(again)", 0),
    )


def test_memory_mapped_into_an_array_lives_as_long_as_the_mapping(steps):
    bind = """
        from cuda.bindings import driver as d
        properties = d.CUmemAllocationProp()
        properties.type, properties.location.type = 1, 1
        properties.allocFlags.usage = d.CU_MEM_CREATE_USAGE_TILE_POOL
        array = cu.get("cuArray3DCreate_v2", struct(16384, 0, 16384, 0, 0, 0, 1, 4, 0x80))
        def bind(operation):
            info = d.CUarrayMapInfo()
            info.resourceType, info.resource.array = 0, array
            info.memOperationType, info.deviceBitMask = operation, 1
            if operation == 1:
                info.memHandle.memHandle = handle = d.cuMemCreate(GiB, properties, 0)[1]
            assert not d.cuMemMapArrayAsync([info], 1, 0)[0]
            if operation == 1:
                d.cuMemRelease(handle)
    """
    steps(
        (bind, 0), ("bind(1)", 1), ("bind(2)", 0), ("bind(1)", 1), ("cu.cuArrayDestroy(array)", 0)
    )


def test_an_importer_pays_nothing(simulate, tmp_path):
    node = simulate()
    exporter, importer = node.member(), node.member(1 * GiB)
    address = str(tmp_path / "socket")
    connect = "import socket; s = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)"
    for member in exporter, importer:
        member(PRELUDE)
        member(connect, address=address)
    importer("s.bind(address)")
    exporter("s.connect(address); socket.send_fds(s, [b'.'], [export(create(3 * GiB, (1, 0), 1))])")
    importer("""
        h = cu.get("cuMemImportFromShareableHandle", socket.recv_fds(s, 1, 1)[1][0], 1)
        cu.cuMemMap(base, 3 * GiB, 0, h, 0)
        assert cu.memory() == (GiB, GiB)
        cu.cuMemUnmap(base, 3 * GiB)
        cu.cuMemRelease(h)
    """)
    assert (exporter.used(), importer.used()) == (3 * GiB, 0)


@pytest.mark.parametrize("location", [(1, 1), (6, 257)])
def test_the_properties_choose_the_card_and_no_context_is_needed(simulate, location):
    node = simulate()
    member = node.member(context=False)
    member("cu.cuInit(0)")
    member(PRELUDE)
    member("create(3 * GiB, location)", location=location)
    assert (member.used(0), member.used(1)) == (0, 3 * GiB) == (0, node.simulator.used(1))
    assert member("code(create, 3 * GiB, location)") == OOM


@pytest.mark.parametrize("location", [(2, 0), (3, 3)])
def test_host_memory_costs_no_card_even_when_the_quota_is_full(simulate, location):
    member = simulate().member()
    member(PRELUDE)
    member("cu.plain(4 * GiB); cu.cuMemRelease(create(2 * MiB, location))", location=location)
    assert (member.used(0), member.used(1), member.card()["refusals"]) == (4 * GiB, 0, 0)


def test_an_unknown_kind_of_location_is_never_taken_for_the_host(simulate):
    member = simulate().member()
    member(PRELUDE)
    assert member("code(create, 2 * MiB, (77, 0))") == 801
    assert "upgrade rayquota" in member.stderr
