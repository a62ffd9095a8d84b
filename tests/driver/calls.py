"""Short forms of the driver calls that these tests repeat."""

import contextlib
import ctypes

from cuda.bindings import driver as cu

KiB, MiB, GiB = 1 << 10, 1 << 20, 1 << 30
SIZE = 256 * MiB
SLACK = SIZE // 4  # a real driver rounds, and keeps some memory for itself

Error = cu.CUresult
Location = cu.CUmemLocationType
PINNED = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
POSIX_FD = cu.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
NON_BLOCKING = cu.CUstream_flags.CU_STREAM_NON_BLOCKING


def ok(answer):
    error, *values = answer
    assert error == Error.CUDA_SUCCESS, error.name
    return values[0] if len(values) == 1 else values


def error_of(answer):
    return answer[0].name.removeprefix("CUDA_ERROR_")


def start(device=0):
    ok(cu.cuInit(0))
    context = ok(cu.cuDevicePrimaryCtxRetain(device))
    ok(cu.cuCtxSetCurrent(context))
    return context


def supports(feature):
    attribute = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{feature}")
    error, value = cu.cuDeviceGetAttribute(attribute, 0)
    return error == Error.CUDA_SUCCESS and bool(value)


def free_memory():
    return ok(cu.cuMemGetInfo())[0]


@contextlib.contextmanager
def takes(size):
    """The block lowers the card's free memory by about `size`, which may be 0 or negative."""
    before = free_memory()
    yield
    taken = before - free_memory()
    assert abs(taken - size) <= SLACK, f"took {taken / MiB} MiB, not {size / MiB}"


def export(name, *argument_types):
    """A function of libcuda.so.1 by its exported name, for the forms that cuda-bindings hides."""
    function = getattr(ctypes.CDLL("libcuda.so.1"), name)
    function.argtypes = argument_types
    return function


def located(properties, kind=Location.CU_MEM_LOCATION_TYPE_DEVICE, index=0):
    properties.location.type, properties.location.id = kind, index
    return properties


def physical_properties(*location):
    properties = located(cu.CUmemAllocationProp(), *location)
    properties.type = PINNED
    return properties


def create_physical(size=SIZE, *, exportable=False):
    properties = physical_properties()
    if exportable:
        properties.requestedHandleTypes = POSIX_FD
    return ok(cu.cuMemCreate(size, properties, 0))


def create_pool(device=0):
    properties = located(cu.CUmemPoolProps(), index=device)
    properties.allocType = PINNED
    return ok(cu.cuMemPoolCreate(properties))


def pool_figure(pool, name):
    attribute = getattr(cu.CUmemPool_attribute, f"CU_MEMPOOL_ATTR_{name}")
    return int(ok(cu.cuMemPoolGetAttribute(pool, attribute)))


def keep_everything(pool):
    threshold = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
    ok(cu.cuMemPoolSetAttribute(pool, threshold, cu.cuuint64_t(2**64 - 1)))


def begin_capture(mode="GLOBAL", stream=None):
    stream = stream or ok(cu.cuStreamCreate(0))
    mode = getattr(cu.CUstreamCaptureMode, f"CU_STREAM_CAPTURE_MODE_{mode}")
    ok(cu.cuStreamBeginCapture(stream, mode))
    return stream


def add_allocation(graph, size=SIZE, after=()):
    """Returns the node and its address."""
    params = cu.CUDA_MEM_ALLOC_NODE_PARAMS()
    located(params.poolProps).allocType = PINNED
    params.bytesize = size
    node = ok(cu.cuGraphAddMemAllocNode(graph, list(after), len(after), params))
    return node, int(params.dptr)


def array_shape(flags=0):
    """A two-dimensional array of SIZE bytes."""
    shape = cu.CUDA_ARRAY3D_DESCRIPTOR()
    shape.Width = shape.Height = 8192
    shape.Format, shape.NumChannels, shape.Flags = cu.CUarray_format.CU_AD_FORMAT_FLOAT, 1, flags
    return shape


def ptx(*, global_bytes=4, local_bytes=4):
    """A module whose kernel `touch` needs the given memory."""
    return f"""
        .version 7.0
        .target sm_70
        .address_size 64
        .visible .global .align 4 .b8 table[{global_bytes}];
        .visible .entry touch() {{
            .local .align 4 .b8 scratch[{local_bytes}];
            .reg .b32 %r<2>;
            .reg .b64 %rd<4>;
            mov.u32 %r0, %tid.x;
            mul.wide.u32 %rd0, %r0, 4;
            mov.u64 %rd1, scratch;
            add.u64 %rd2, %rd1, %rd0;
            st.local.u32 [%rd2], %r0;
            ld.local.u32 %r1, [scratch];
            st.global.u32 [table], %r1;
            ret;
        }}\0""".encode()


def launch(function, stream=0):
    return cu.cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, stream, 0, 0)
