"""Linear memory, arrays and legacy IPC, as NVIDIA documents them."""

import ctypes
import os

import pytest
from cuda.bindings import driver as cu
from driver.calls import (
    SIZE,
    GiB,
    KiB,
    MiB,
    array_shape,
    error_of,
    free_memory,
    ok,
    physical_properties,
    start,
    takes,
)
from driver.child import Child, on_the_card

pytestmark = pytest.mark.one_card


@on_the_card
def test_an_allocation_holds_memory_until_it_is_freed():
    start()
    with takes(SIZE):
        address = int(ok(cu.cuMemAlloc(SIZE)))
    base, size = ok(cu.cuMemGetAddressRange(address + 12345))
    assert (int(base), size) == (address, SIZE)
    with takes(-SIZE):
        ok(cu.cuMemFree(address))
    assert error_of(cu.cuMemFree(address)) == "INVALID_VALUE"


@on_the_card
def test_impossible_sizes_are_refused_and_take_nothing():
    start()
    with takes(0):
        assert error_of(cu.cuMemAlloc(0)) == "INVALID_VALUE"
        assert error_of(cu.cuMemAlloc(ok(cu.cuDeviceTotalMem(0)) + GiB)) == "OUT_OF_MEMORY"


@on_the_card
def test_small_copies_come_back():
    start()
    address, back = ok(cu.cuMemAlloc(KiB)), bytearray(8)
    ok(cu.cuMemcpyHtoD(address, b"rayquota", 8))
    ok(cu.cuMemsetD8(address, ord("-"), 3))
    ok(cu.cuMemcpyDtoH(back, address, 8))
    assert back == b"---quota"


@on_the_card
def test_a_pitched_allocation_takes_pitch_times_height():
    start()
    before = free_memory()
    _, pitch = ok(cu.cuMemAllocPitch(1000, SIZE // KiB, 4))
    assert pitch >= 1000
    assert before - free_memory() >= pitch * SIZE // KiB


@on_the_card
def test_managed_and_pinned_memory_are_known_by_their_addresses():
    start()
    attribute = cu.CUpointer_attribute
    managed = ok(cu.cuMemAllocManaged(MiB, cu.CUmemAttach_flags.CU_MEM_ATTACH_GLOBAL))
    assert ok(cu.cuPointerGetAttribute(attribute.CU_POINTER_ATTRIBUTE_IS_MANAGED, managed))
    with takes(0):
        pinned = ok(cu.cuMemAllocHost(SIZE))
    kind = ok(cu.cuPointerGetAttribute(attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE, pinned))
    assert kind == cu.CUmemorytype.CU_MEMORYTYPE_HOST


@on_the_card
def test_arrays_hold_memory_until_they_are_destroyed():
    start()
    with takes(SIZE):
        array = ok(cu.cuArray3DCreate(array_shape()))
    with takes(SIZE * 4 // 3):
        mipmap = ok(cu.cuMipmappedArrayCreate(array_shape(), 99))
    assert ok(cu.cuArray3DGetDescriptor(ok(cu.cuMipmappedArrayGetLevel(mipmap, 13)))).Width == 1
    assert error_of(cu.cuArrayGetMemoryRequirements(array, 0)) == "INVALID_VALUE"
    with takes(-SIZE * 7 // 3):
        ok(cu.cuArrayDestroy(array))
        ok(cu.cuMipmappedArrayDestroy(mipmap))


@on_the_card
def test_sparse_and_deferred_arrays_take_nothing():
    start()
    with takes(0):
        ok(cu.cuArray3DCreate(array_shape(cu.CUDA_ARRAY3D_SPARSE)))
        deferred = ok(cu.cuArray3DCreate(array_shape(cu.CUDA_ARRAY3D_DEFERRED_MAPPING)))
    assert ok(cu.cuArrayGetMemoryRequirements(deferred, 0)).size >= SIZE


@on_the_card
def test_an_array_keeps_its_mapped_memory_alive():
    start()
    properties = physical_properties()
    properties.allocFlags.usage = cu.CU_MEM_CREATE_USAGE_TILE_POOL
    array = ok(cu.cuArray3DCreate(array_shape(cu.CUDA_ARRAY3D_DEFERRED_MAPPING)))
    size = SIZE + 2 * MiB
    part = cu.CUarrayMapInfo()
    part.resourceType = cu.CUresourcetype.CU_RESOURCE_TYPE_ARRAY
    part.resource.array = array
    part.deviceBitMask = 1

    def apply(operation, handle):
        part.memOperationType, part.memHandle.memHandle = operation, handle
        ok(cu.cuMemMapArrayAsync([part], 1, 0))
        ok(cu.cuCtxSynchronize())

    with takes(size):
        handle = ok(cu.cuMemCreate(size, properties, 0))
        apply(cu.CUmemOperationType.CU_MEM_OPERATION_TYPE_MAP, handle)
        ok(cu.cuMemRelease(handle))
    with takes(-size):
        apply(cu.CUmemOperationType.CU_MEM_OPERATION_TYPE_UNMAP, 0)
        ok(cu.cuArrayDestroy(array))


def export_by_ipc():
    start()
    handle = ok(cu.cuIpcGetMemHandle(ok(cu.cuMemAlloc(SIZE))))
    yield ctypes.string_at(handle.getPtr(), cu.CU_IPC_HANDLE_SIZE)


@on_the_card
def test_ipc_opens_are_counted_and_take_nothing():
    start()
    with Child(os.environ, export_by_ipc) as exporter:
        handle, flags = cu.CUipcMemHandle(), cu.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
        ctypes.memmove(handle.getPtr(), exporter.step(), cu.CU_IPC_HANDLE_SIZE)
        with takes(0):
            first, second = (int(ok(cu.cuIpcOpenMemHandle(handle, flags))) for _ in range(2))
            assert first == second
            ok(cu.cuIpcCloseMemHandle(first))
            ok(cu.cuIpcCloseMemHandle(first))
