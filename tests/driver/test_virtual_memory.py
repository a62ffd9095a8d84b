"""The lifetime of cuMemCreate's memory, as NVIDIA documents it."""

import os

import pytest
from cuda.bindings import driver as cu
from driver.calls import (
    POSIX_FD,
    SIZE,
    GiB,
    Location,
    create_physical,
    error_of,
    ok,
    physical_properties,
    start,
    supports,
    takes,
)
from driver.child import Child, on_the_card

pytestmark = pytest.mark.one_card


def mapped(handle):
    address = int(ok(cu.cuMemAddressReserve(SIZE, 0, 0, 0)))
    ok(cu.cuMemMap(address, SIZE, 0, handle, 0))
    return address


@on_the_card
def test_sizes_are_multiples_of_the_granularity_and_addresses_take_nothing():
    start()
    minimum = cu.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
    granularity = ok(cu.cuMemGetAllocationGranularity(physical_properties(), minimum))
    assert error_of(cu.cuMemCreate(granularity + 1, physical_properties(), 0)) == "INVALID_VALUE"
    with takes(0):
        ok(cu.cuMemAddressReserve(64 * GiB, 0, 0, 0))


@on_the_card
def test_memory_lasts_until_every_handle_and_mapping_is_gone():
    start()
    with takes(SIZE):
        handle = create_physical()
        address = mapped(handle)
        retained = ok(cu.cuMemRetainAllocationHandle(address + 100))
        assert int(retained) == int(handle)
        ok(cu.cuMemRelease(handle))
        ok(cu.cuMemUnmap(address, SIZE))
        address = mapped(retained)
        ok(cu.cuMemRelease(retained))
    with takes(-SIZE):
        ok(cu.cuMemUnmap(address, SIZE))


@on_the_card
def test_a_mapping_cannot_be_unmapped_in_part_or_mapped_over():
    start()
    handle = create_physical()
    address = mapped(handle)
    assert error_of(cu.cuMemUnmap(address, SIZE // 2)) != "CUDA_SUCCESS"
    assert error_of(cu.cuMemMap(address, SIZE, 0, handle, 0)) != "CUDA_SUCCESS"


@on_the_card
def test_an_exported_descriptor_keeps_memory_alive():
    start()
    with takes(SIZE):
        handle = create_physical(exportable=True)
        descriptor = ok(cu.cuMemExportToShareableHandle(handle, POSIX_FD, 0))
        ok(cu.cuMemRelease(handle))
    with takes(-SIZE):
        os.close(descriptor)


def import_and_release(descriptor):
    start()
    with takes(0):
        handle = ok(cu.cuMemImportFromShareableHandle(descriptor, POSIX_FD))
        os.close(descriptor)
    yield
    with takes(-SIZE):
        ok(cu.cuMemRelease(handle))
    yield


@on_the_card
def test_an_importer_takes_nothing_and_keeps_memory_alive():
    start()
    handle = create_physical(exportable=True)
    descriptor = ok(cu.cuMemExportToShareableHandle(handle, POSIX_FD, 0))
    with Child(os.environ, import_and_release, descriptor, pass_fds=[descriptor]) as importer:
        importer.step()
        with takes(0):
            os.close(descriptor)
            ok(cu.cuMemRelease(handle))
        importer.step()


@on_the_card
def test_host_memory_takes_nothing_from_the_card():
    start()
    with takes(0):
        answer = cu.cuMemCreate(
            SIZE, physical_properties(Location.CU_MEM_LOCATION_TYPE_HOST_NUMA), 0
        )
    if supports("HOST_NUMA_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED"):
        ok(answer)
