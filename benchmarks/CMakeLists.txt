add_executable(benchmark_calls calls.c)
target_link_libraries(benchmark_calls PRIVATE ${CMAKE_DL_LIBS} pthread)
