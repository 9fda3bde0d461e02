# Builds and runs the outside project in this folder, taking fusejit by ROUTE.

set(work ${BUILD}/tests/package-${ROUTE})
macro(run)
  execute_process(COMMAND ${ARGN} COMMAND_ERROR_IS_FATAL ANY)
endmacro()

if(ROUTE STREQUAL find_package)
  file(REMOVE_RECURSE ${work})
  run(${CMAKE_COMMAND} --install ${BUILD} --prefix ${work}/staging)
  file(RENAME ${work}/staging ${work}/prefix)  # The package must not depend on where it was put.
  set(route -DCMAKE_PREFIX_PATH=${work}/prefix)

  file(GLOB_RECURSE installed ${work}/prefix/*.hpp ${work}/prefix/*.cmake)
  foreach(file IN LISTS installed)
    file(STRINGS ${file} leaks REGEX "#include <[^>]*[./]|fusejit_dep_|LLVM")
    if(leaks)
      message(FATAL_ERROR "${file} needs one of our dependencies: ${leaks}")
    endif()
  endforeach()
  file(GLOB_RECURSE library ${work}/prefix/libfusejit.so)
  execute_process(COMMAND readelf --dynamic --dyn-syms --wide ${library}
    OUTPUT_VARIABLE dynamic COMMAND_ERROR_IS_FATAL ANY)
  if(dynamic MATCHES "lib(LLVM|fmt|spdlog|xxhash|hiredis|ssl|crypto|cuda|nvrtc)|N[0-9](asio|llvm|fmt|spdlog)| redis")
    message(FATAL_ERROR "libfusejit.so needs or exports ${CMAKE_MATCH_0}")
  endif()

  if(CUDART)  # The C example, with nothing but what pkg-config says of fusejit.
    cmake_path(GET library PARENT_PATH library_folder)
    set(ENV{PKG_CONFIG_PATH} ${library_folder}/pkgconfig)
    run(pkg-config --cflags --libs fusejit OUTPUT_VARIABLE flags)
    separate_arguments(flags UNIX_COMMAND ${flags})
    run(cc -std=c99 -pedantic -Wall -Wextra -Werror ${SOURCE}/examples/from_c.c -o ${work}/from_c
      ${flags} -isystem ${CUDA_ROOT}/include ${CUDART} -lpthread -ldl -lrt)
    run(${CMAKE_COMMAND} -E env LD_LIBRARY_PATH=${library_folder}:$ENV{LD_LIBRARY_PATH}
      FUSEJIT_CACHE_DIR=${work}/cache ${work}/from_c)
  endif()
else()
  set(route -DFUSEJIT_SOURCE=${SOURCE} -DCUDAToolkit_ROOT=${CUDA_ROOT}
    -DCMAKE_UNITY_BUILD=ON -DCMAKE_UNITY_BUILD_BATCH_SIZE=0)
endif()

set(kernels "${work}/my kernels")
file(WRITE "${kernels}/m.json" [[{"version": 1, "kernels": [{"file": "k.cu", "entry": "k"}]}]])
file(WRITE "${kernels}/k.cu" "#include \"k.h\"\n__global__ void k(int* p) { *p = V; }")
set(ENV{FUSEJIT_CACHE_DIR} ${work}/cache)
run(${CMAKE_COMMAND} -S ${CMAKE_CURRENT_LIST_DIR} -B ${work}/build -G ${GENERATOR}
  -DCMAKE_CXX_COMPILER=${COMPILER} "-DMANIFEST=${kernels}/m.json" ${route})
if(ROUTE STREQUAL add_subdirectory AND NOT "$ENV{STRESS}" STREQUAL long)
  return()  # Building it compiles the whole library again.
endif()
foreach(value 1 2)  # Editing a kernel's header packs the bundle again.
  file(WRITE "${kernels}/k.h" "#define V ${value}")
  run(${CMAKE_COMMAND} --build ${work}/build --target consumer)
  run(${work}/build/consumer)
endforeach()
