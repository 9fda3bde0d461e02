find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module
  OPTIONAL_COMPONENTS Development.SABIModule)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS native/*.cpp)
nanobind_add_module(fusejit_python ${sources}
  STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS NB_DOMAIN fusejit)
target_include_directories(fusejit_python PRIVATE .)
fusejit_expose_folder(fusejit_python extension)
target_link_libraries(fusejit_python PRIVATE fusejit_engine)
# Only the entry point is exported, so a libfusejit in the same process stays a separate copy.
target_link_options(fusejit_python PRIVATE
  LINKER:-z,now,--version-script=${CMAKE_CURRENT_SOURCE_DIR}/native/exports.map)

# The build folder holds a package that can be imported, with links to the sources.
set(package ${CMAKE_CURRENT_BINARY_DIR}/fusejit)
set_target_properties(fusejit_python PROPERTIES OUTPUT_NAME _native LIBRARY_OUTPUT_DIRECTORY ${package})
file(MAKE_DIRECTORY ${package}/bin)
file(CREATE_LINK ${PROJECT_BINARY_DIR}/fusejit ${package}/bin/fusejit SYMBOLIC)
file(CREATE_LINK ${PROJECT_SOURCE_DIR}/extension ${package}/extension SYMBOLIC)
file(GLOB names CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/fusejit fusejit/*)
list(REMOVE_ITEM names __pycache__)
foreach(name IN LISTS names)
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/fusejit/${name} ${package}/${name} SYMBOLIC)
endforeach()
add_dependencies(fusejit_python fusejit_cli)
# So that torch.compile finds the backend there too. pyproject.toml has the wheel's entry point.
set(metadata ${CMAKE_CURRENT_BINARY_DIR}/fusejit-${PROJECT_VERSION}.dist-info)
file(WRITE ${metadata}/METADATA "Metadata-Version: 2.1\nName: fusejit\nVersion: ${PROJECT_VERSION}\n")
file(WRITE ${metadata}/entry_points.txt "[torch_dynamo_backends]\nfusejit = fusejit._backend:backend\n")

# Never built here: an extension's runtime is compiled on the user's machine. This is for clang-tidy.
file(GLOB sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/extension/runtime/*.cpp
     ${PROJECT_SOURCE_DIR}/extension/launcher.cpp)
add_library(extension_runtime OBJECT EXCLUDE_FROM_ALL ${sources})
target_include_directories(extension_runtime PRIVATE ${PROJECT_SOURCE_DIR}/extension/include)
target_link_libraries(extension_runtime PRIVATE Python::Module fusejit_dep_cuda)
target_compile_definitions(extension_runtime PRIVATE FUSEJIT_WITH_CUDA=1 FUSEJIT_E4M3_SATURATES=0
                           FUSEJIT_KEEPS_INDEX_ERRORS=1 FUSEJIT_INTS_ARE_FLOATS=1)

# A wheel holds these, and the Python sources.
install(TARGETS fusejit_python DESTINATION fusejit COMPONENT python EXCLUDE_FROM_ALL)
install(PROGRAMS $<TARGET_FILE:fusejit_cli> DESTINATION fusejit/bin COMPONENT python EXCLUDE_FROM_ALL)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/extension DESTINATION fusejit COMPONENT python EXCLUDE_FROM_ALL)
