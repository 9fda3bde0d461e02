# Each dependency becomes an interface target. All are compiled in, with hidden symbols: users of
# the library need none of them, and other copies in the same process do not clash with ours.

function(fusejit_header_dependency name header package)
  cmake_parse_arguments(arg "" "" "HINTS;DEFINE" ${ARGN})
  string(TOUPPER "FUSEJIT_${name}_INCLUDE_DIR" folder)
  find_path(${folder} ${header} HINTS ${arg_HINTS})
  if(NOT ${folder})
    message(FATAL_ERROR "fusejit needs ${header}. Install ${package}, or run ./dev build.")
  endif()
  add_library(fusejit_dep_${name} INTERFACE)
  target_include_directories(fusejit_dep_${name} SYSTEM INTERFACE ${${folder}})
  target_compile_definitions(fusejit_dep_${name} INTERFACE ${arg_DEFINE})
endfunction()

find_package(Threads REQUIRED)

fusejit_header_dependency(fmt fmt/core.h libfmt-dev)
fusejit_header_dependency(spdlog spdlog/logger.h libspdlog-dev DEFINE SPDLOG_FMT_EXTERNAL)
fusejit_header_dependency(xxhash xxhash.h libxxhash-dev DEFINE XXH_INLINE_ALL)
fusejit_header_dependency(json nlohmann/json.hpp nlohmann-json3-dev)
fusejit_header_dependency(cli11 CLI/CLI.hpp libcli11-dev)
fusejit_header_dependency(asio asio/ip/tcp.hpp libasio-dev DEFINE ASIO_DISABLE_VISIBILITY)

# Only OpenSSL's headers are needed: the machine's own libssl is opened at run time, for rediss://.
fusejit_header_dependency(openssl openssl/core.h "libssl-dev, version 3")

fusejit_header_dependency(hiredis hiredis/hiredis.h libhiredis-dev)
find_library(FUSEJIT_HIREDIS libhiredis.a HINTS ${FUSEJIT_HIREDIS_INCLUDE_DIR}/../lib)
if(NOT FUSEJIT_HIREDIS)
  message(FATAL_ERROR "fusejit needs libhiredis.a. Install libhiredis-dev, or run ./dev build.")
endif()
target_link_libraries(fusejit_dep_hiredis INTERFACE ${FUSEJIT_HIREDIS})

# Only CUDA's headers are needed: NVRTC and the driver are opened at run time. CUDAToolkit_ROOT may
# be a toolkit, or the nvidia/cu13 folder of NVIDIA's wheels.
set(fusejit_cuda_roots ${CUDAToolkit_ROOT} $ENV{CUDA_HOME} $ENV{CUDA_PATH} /usr/local/cuda /opt/cuda)
if(SKBUILD)  # pip has put those wheels in the build's own site-packages.
  list(TRANSFORM CMAKE_PREFIX_PATH APPEND /nvidia/cu13 OUTPUT_VARIABLE wheel_roots)
  list(PREPEND fusejit_cuda_roots ${wheel_roots})
endif()
list(TRANSFORM fusejit_cuda_roots APPEND /include OUTPUT_VARIABLE cuda_hints)
fusejit_header_dependency(cuda cuda.h "the CUDA toolkit" HINTS ${cuda_hints})
fusejit_header_dependency(nvrtc nvrtc.h "the CUDA toolkit" HINTS ${cuda_hints})

file(GLOB llvm_roots /usr/lib/llvm-*)
list(SORT llvm_roots COMPARE NATURAL ORDER DESCENDING)
find_library(FUSEJIT_LLVM_SUPPORT libLLVMSupport.a HINTS ${LLVM_ROOT} ${llvm_roots} PATH_SUFFIXES lib)
if(NOT FUSEJIT_LLVM_SUPPORT)
  message(FATAL_ERROR "fusejit needs libLLVMSupport.a. Install llvm-dev, or run ./dev build.")
endif()
get_filename_component(llvm_lib ${FUSEJIT_LLVM_SUPPORT} DIRECTORY)
fusejit_header_dependency(llvm llvm/Support/SHA256.h llvm-dev
  HINTS ${llvm_lib}/../include DEFINE LLVM_DISABLE_ABI_BREAKING_CHECKS_ENFORCING=1)
target_link_libraries(fusejit_dep_llvm INTERFACE ${FUSEJIT_LLVM_SUPPORT})

# The examples, benchmarks and GPU tests use the CUDA runtime API, as callers do. The library does not.
find_library(FUSEJIT_CUDART libcudart_static.a
  HINTS ${FUSEJIT_CUDA_INCLUDE_DIR}/.. ${fusejit_cuda_roots} PATH_SUFFIXES lib64 lib)
if(FUSEJIT_CUDART)
  add_library(fusejit_dep_cudart INTERFACE)
  target_link_libraries(fusejit_dep_cudart
    INTERFACE fusejit_dep_cuda ${FUSEJIT_CUDART} Threads::Threads ${CMAKE_DL_LIBS} rt)
endif()
