# The name starts with neither "libcuda.so" nor "libcudart": vLLM finds those by prefix.
add_library(rayquota SHARED
  ledger/admission.c ledger/file.c ledger/hold.c ledger/snapshot.c
  hooks/arrays.c hooks/contexts.c hooks/graphs.c hooks/linear.c hooks/pools.c hooks/view.c
  hooks/vmm.c
  claim.c device.c interpose.c member.c message.c overhead.c pool.c table.c)
target_include_directories(rayquota PRIVATE .)

# Declare every version of each call under its exported name, so the compiler checks our hooks.
target_compile_definitions(rayquota PRIVATE
  __CUDA_API_VERSION_INTERNAL NVML_NO_UNVERSIONED_FUNC_DEFS)

# Before glibc 2.34 these two held calls that are now in libc.
target_link_libraries(rayquota PRIVATE -Wl,--no-as-needed -l:libdl.so.2 -l:libpthread.so.0)
target_link_options(rayquota PRIVATE
  -Wl,-Bsymbolic -Wl,-z,nodelete -Wl,--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)

install(TARGETS rayquota LIBRARY DESTINATION rayquota/lib)
