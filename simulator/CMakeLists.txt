# Stand-ins for NVIDIA's libraries. Each file is named by its soname, since a wheel holds no links.
find_package(Threads REQUIRED)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options(-Wno-unused-parameter -fno-semantic-interposition)
include_directories(${CMAKE_CURRENT_SOURCE_DIR} ${CMAKE_CURRENT_BINARY_DIR})

set(generated
    driver_stubs.c driver_twins.c driver_errors.inc
    driver_13000.c driver_13000.map driver_12020.c driver_12020.map
    nvml_stubs.c nvml_errors.inc
    runtime_stubs.c runtime_twins.c runtime_errors.inc runtime_calls.inc runtime_lookups.inc)
list(TRANSFORM nvidia_wheels PREPEND -I OUTPUT_VARIABLE header_flags)
add_custom_command(
  OUTPUT ${generated}
  COMMAND ${Python_EXECUTABLE} ${CMAKE_CURRENT_SOURCE_DIR}/generate.py . ${CMAKE_C_COMPILER}
          ${header_flags}
  DEPENDS generate.py cudart-lookups.tsv
  VERBATIM)
add_custom_target(simulator_generated DEPENDS ${generated})
add_custom_target(simulator)

function(stand_in target path)
  cmake_path(GET path FILENAME soname)
  cmake_path(GET path PARENT_PATH folder)
  add_library(${target} SHARED ${ARGN})
  add_dependencies(${target} simulator_generated)
  add_dependencies(simulator ${target})
  set_target_properties(
    ${target} PROPERTIES OUTPUT_NAME ${soname} PREFIX "" SUFFIX ""
    LIBRARY_OUTPUT_DIRECTORY ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/simulator/${folder})
  # Without -Bsymbolic, a preloaded hook would leak into cuGetProcAddress's answers.
  target_link_options(${target} PRIVATE LINKER:-Bsymbolic)
  target_link_libraries(${target} PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
  install(TARGETS ${target} LIBRARY DESTINATION rayquota/lib/simulator/${folder})
endfunction()

function(export_only target script)
  target_link_options(${target} PRIVATE LINKER:--version-script=${script})
  set_target_properties(${target} PROPERTIES LINK_DEPENDS ${script})
endfunction()

set(books books/accounts.c books/holders.c books/machine.c)
stand_in(simulator_books libbooks.so ${books})
set_target_properties(simulator_books PROPERTIES C_VISIBILITY_PRESET default)

stand_in(simulator_nvml libnvidia-ml.so.1 nvml/nvml.c nvml_stubs.c ${books})

file(GLOB driver CONFIGURE_DEPENDS driver/*.c)
add_library(simulator_driver OBJECT ${driver} driver_stubs.c driver_twins.c ${books})
add_dependencies(simulator_driver simulator_generated)
foreach(version 13000 12020)
  stand_in(simulator_cuda_${version} ${version}/libcuda.so.1
           driver_${version}.c $<TARGET_OBJECTS:simulator_driver>)
  export_only(simulator_cuda_${version} ${CMAKE_CURRENT_BINARY_DIR}/driver_${version}.map)
endforeach()

file(GLOB runtime CONFIGURE_DEPENDS runtime/*.c)
stand_in(simulator_runtime libcudart.so.13 ${runtime} runtime_stubs.c runtime_twins.c)
export_only(simulator_runtime ${CMAKE_CURRENT_SOURCE_DIR}/runtime/versions.map)

stand_in(simulator_cublas libcublas-stand-in.so.1 cublas/cublas.c)

stand_in(simulator_nccl libnccl.so.2 nccl/collective.c nccl/communicator.c nccl/reduce.c)
target_link_libraries(simulator_nccl PRIVATE simulator_runtime)
