add_custom_target(fusejit_benchmarks)

function(fusejit_benchmark name)
  add_executable(bench_${name} ${name}.cpp)
  target_link_libraries(bench_${name} PRIVATE ${ARGN} fusejit_dep_cudart)
  target_include_directories(bench_${name} PRIVATE ${PROJECT_SOURCE_DIR}/examples)
  set_target_properties(bench_${name} PROPERTIES OUTPUT_NAME ${name})
  add_dependencies(fusejit_benchmarks bench_${name})
endfunction()

# Times the shared library. The layers give its baseline the same source and cubin.
fusejit_benchmark(latency fusejit fusejit_jit fusejit_cache fusejit_dep_nvrtc)
fusejit_benchmark(lookup fusejit_engine)
fusejit_benchmark(memory fusejit)
fusejit_benchmark(stores fusejit_engine)
