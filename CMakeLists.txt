cmake_minimum_required(VERSION 3.20)
project(rayquota C)

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_VISIBILITY_PRESET hidden)
add_compile_definitions(_GNU_SOURCE)
add_compile_options(-Wall -Wextra -Wshadow)

option(RAYQUOTA_WERROR "Treat warnings as errors" OFF)
if(RAYQUOTA_WERROR)
  add_compile_options(-Werror)
endif()

set(RAYQUOTA_SANITIZE "" CACHE STRING "Sanitizers to build with, as for -fsanitize=")
if(RAYQUOTA_SANITIZE)
  add_compile_options(-g -fsanitize=${RAYQUOTA_SANITIZE} -fno-sanitize-recover=all)
  add_link_options(-fsanitize=${RAYQUOTA_SANITIZE})
endif()

# An editable install loads the libraries from the source tree.
if(SKBUILD_STATE STREQUAL "editable")
  set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_SOURCE_DIR}/rayquota/lib)
elseif(NOT CMAKE_LIBRARY_OUTPUT_DIRECTORY)
  set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
endif()

find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND ${Python_EXECUTABLE} -c "import nvidia.cu13 as n; print(*n.__path__, sep=';', end='')"
  OUTPUT_VARIABLE nvidia_wheels COMMAND_ERROR_IS_FATAL ANY)
list(TRANSFORM nvidia_wheels APPEND /include)
include_directories(SYSTEM ${nvidia_wheels})

add_subdirectory(shim)
add_subdirectory(simulator)
if(SKBUILD_STATE STREQUAL "editable")
  add_subdirectory(benchmarks EXCLUDE_FROM_ALL)
endif()
