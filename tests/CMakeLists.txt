find_package(doctest REQUIRED)
include(${doctest_DIR}/doctest.cmake)

# Takes the driver's place, under the driver's name, for the tests that run without a GPU.
add_library(stand_in_driver SHARED stand_in/driver.cpp)
target_link_libraries(stand_in_driver PRIVATE fusejit_settings fusejit_dep_cuda)
set_target_properties(stand_in_driver PROPERTIES
  OUTPUT_NAME cuda SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY stand_in)

add_library(stand_in_runtime SHARED stand_in/runtime.cpp)
target_link_libraries(stand_in_runtime PRIVATE fusejit_settings fusejit_dep_cuda stand_in_driver)
set_target_properties(stand_in_runtime PROPERTIES LIBRARY_OUTPUT_DIRECTORY stand_in)

# Runs a kernel that g++ has compiled. It switches stacks with longjmp, which fortifying forbids.
add_library(stand_in_threads SHARED stand_in/threads.cpp)
target_link_libraries(stand_in_threads PRIVATE fusejit_settings Threads::Threads)
target_compile_options(stand_in_threads PRIVATE -O2 -U_FORTIFY_SOURCE)
set_target_properties(stand_in_threads PROPERTIES LIBRARY_OUTPUT_DIRECTORY stand_in)

add_library(stand_in_nccl SHARED stand_in/nccl.cpp)
fusejit_expose_folder(stand_in_nccl libraries)
target_link_libraries(stand_in_nccl PRIVATE fusejit_settings fusejit_dep_cuda stand_in_driver)
# It uses whichever driver the process has loaded.
set_target_properties(stand_in_nccl PROPERTIES LIBRARY_OUTPUT_DIRECTORY stand_in SKIP_BUILD_RPATH ON)

# A program that uses the shared library, for the tests that need whole processes.
add_executable(probe probe/probe.cpp probe/faults.cpp)
target_link_libraries(probe PRIVATE fusejit fusejit_settings Threads::Threads ${CMAKE_DL_LIBS})
set_target_properties(probe PROPERTIES ENABLE_EXPORTS ON UNITY_BUILD OFF)

add_library(test_helpers STATIC helpers.cpp runner.cpp)
set_target_properties(test_helpers PROPERTIES UNITY_BUILD OFF)  # runner.cpp implements doctest.
fusejit_expose_folder(test_helpers tests)
target_link_libraries(test_helpers PUBLIC fusejit_engine fusejit_dep_json doctest::doctest)
target_compile_definitions(test_helpers PUBLIC DOCTEST_CONFIG_SUPER_FAST_ASSERTS
  PRIVATE SOURCE_FOLDER="${PROJECT_SOURCE_DIR}")
# Tests spend their time in the library and in NVRTC, and optimising them doubles the build.
target_compile_options(test_helpers PUBLIC -O0)

file(GLOB gpu_sources CONFIGURE_DEPENDS gpu/*_test.cpp */*_gpu_test.cpp)
file(GLOB sources CONFIGURE_DEPENDS */*_test.cpp)
list(REMOVE_ITEM sources ${gpu_sources})
add_executable(host_tests main.cpp servers.cpp fuzz/readers.cpp ops/allocations.cpp
  ../cli/workers.cpp ${sources})
fusejit_expose_folder(host_tests cli)
target_link_libraries(host_tests PRIVATE test_helpers fusejit_capi stand_in_driver)
add_dependencies(host_tests probe fusejit_cli)
doctest_discover_tests(host_tests ADD_LABELS 0
  PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 300 LABELS host)

# Links only with clang, in the build that `./dev fuzz` configures.
add_executable(fuzzer EXCLUDE_FROM_ALL fuzz/libfuzzer.cpp fuzz/readers.cpp)
fusejit_expose_folder(fuzzer tests)
target_link_libraries(fuzzer PRIVATE fusejit_deploy -fsanitize=fuzzer)

if(TARGET fusejit_dep_cudart)
  add_executable(gpu_tests gpu/main.cpp gpu/harness.cpp gpu/older_gpus.cpp ${gpu_sources})
  target_link_libraries(gpu_tests PRIVATE test_helpers fusejit_dep_cudart)
  set_source_files_properties(gpu/harness.cpp linear/linear_gpu_test.cpp
    scan/selective_scan_gpu_test.cpp PROPERTIES COMPILE_OPTIONS -O2)
  doctest_discover_tests(gpu_tests TEST_PREFIX "gpu: " ADD_LABELS 0
    PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 600 LABELS gpu RESOURCE_LOCK gpu)
else()
  add_test(NAME "gpu: all" COMMAND sh -c "echo there is no libcudart_static.a && exit 77")
  set_tests_properties("gpu: all" PROPERTIES SKIP_RETURN_CODE 77 LABELS gpu)
endif()

foreach(example rms_norm user_kernel fuse embedded_bundle from_c)
  if(TARGET example_${example})
    add_test(NAME "example: ${example}" COMMAND example_${example})
    set_tests_properties("example: ${example}" PROPERTIES
      SKIP_REGULAR_EXPRESSION "^[^\n]*nothing was launched\n$"  # With no error before or after.
      ENVIRONMENT FUSEJIT_CACHE_DIR=${CMAKE_CURRENT_BINARY_DIR}/example-cache)
  endif()
endforeach()

if(TARGET example_mamba_block)
  foreach(sizes "8;1024;256" "3;131;768" "2;50;2560" "1;5;100")
    list(JOIN sizes x name)
    add_test(NAME "example: mamba_block ${name}" COMMAND example_mamba_block ${sizes})
    set_tests_properties("example: mamba_block ${name}" PROPERTIES SKIP_RETURN_CODE 77 LABELS gpu
      RESOURCE_LOCK gpu ENVIRONMENT FUSEJIT_CACHE_DIR=${CMAKE_CURRENT_BINARY_DIR}/example-cache)
  endforeach()
endif()

foreach(route find_package add_subdirectory)
  add_test(NAME "package: ${route}" COMMAND ${CMAKE_COMMAND} -DROUTE=${route}
    -DSOURCE=${PROJECT_SOURCE_DIR} -DBUILD=${PROJECT_BINARY_DIR} -DGENERATOR=${CMAKE_GENERATOR}
    -DCOMPILER=${CMAKE_CXX_COMPILER} -DCUDA_ROOT=${FUSEJIT_CUDA_INCLUDE_DIR}/..
    -DCUDART=${FUSEJIT_CUDART}
    -P ${CMAKE_CURRENT_SOURCE_DIR}/package/check.cmake)
endforeach()

# Never built here. It gives clang-tidy the outside project's flags and generated header.
add_executable(consumer EXCLUDE_FROM_ALL package/consumer.cpp)
target_link_libraries(consumer PRIVATE fusejit)
target_compile_definitions(consumer PRIVATE MANIFEST="")
fusejit_embed_bundle(consumer NAME packed OPS "rms_norm hidden=64 dtype=fp16" ARCHS sm_90)
