enable_language(C)
add_custom_target(fusejit_examples)

function(fusejit_example name)
  add_executable(example_${name} ${ARGN})
  target_link_libraries(example_${name} PRIVATE fusejit::fusejit fusejit_dep_cudart)
  set_target_properties(example_${name} PROPERTIES OUTPUT_NAME ${name})
  add_dependencies(fusejit_examples example_${name})
endfunction()

fusejit_example(rms_norm rms_norm.cpp)
fusejit_example(user_kernel user_kernel.cpp)
fusejit_example(fuse fuse.cpp)
fusejit_example(mamba_block mamba_block/main.cpp mamba_block/reference.cpp)

fusejit_example(from_c from_c.c)
set_target_properties(example_from_c PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)

fusejit_example(embedded_bundle bundle/main.cpp)
fusejit_embed_bundle(example_embedded_bundle NAME kernel_bundle MANIFESTS bundle/kernels.json)

# The kernel's source goes into the program too, so that it is one file to ship.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS bundle/widen.cu)
file(READ bundle/widen.cu text)
file(CONFIGURE OUTPUT generated/widen_source.hpp @ONLY
  CONTENT "inline constexpr const char* widen_source = R\"cuda(@text@)cuda\";\n")
target_include_directories(example_embedded_bundle PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/generated)
