cmake_minimum_required(VERSION 3.22)
project(consumer LANGUAGES CXX)

if(FUSEJIT_SOURCE)
  add_subdirectory(${FUSEJIT_SOURCE} fusejit)
else()
  find_package(fusejit 0.1 REQUIRED)
endif()

add_executable(consumer consumer.cpp)
target_link_libraries(consumer PRIVATE fusejit::fusejit)
target_compile_definitions(consumer PRIVATE MANIFEST="${MANIFEST}")
fusejit_embed_bundle(consumer NAME packed MANIFESTS ${MANIFEST}
  OPS "rms_norm hidden=64 dtype=fp16" ARCHS sm_80 sm_90)
