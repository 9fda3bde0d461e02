cmake_minimum_required(VERSION 3.22)

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS include/fusejit/version.hpp)
file(STRINGS include/fusejit/version.hpp version REGEX "^#define FUSEJIT_VERSION_")
string(REGEX MATCHALL "[0-9]+" version "${version}")
list(JOIN version . version)
project(fusejit VERSION ${version} LANGUAGES CXX)

option(FUSEJIT_BUILD_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(FUSEJIT_BUILD_EXAMPLES "Build the examples and benchmarks" ${PROJECT_IS_TOP_LEVEL})
option(FUSEJIT_BUILD_PYTHON "Build the Python package" OFF)
option(FUSEJIT_WERROR "Treat warnings as errors" OFF)
if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
string(REPLACE -O3 -O2 CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)

include(GNUInstallDirs)
include(CMakePackageConfigHelpers)
include(cmake/Dependencies.cmake)
include(cmake/EmbedBundle.cmake)
include(cmake/Layers.cmake)

file(GLOB device_code CONFIGURE_DEPENDS templates/*/*)
add_custom_command(OUTPUT embedded.cpp
  COMMAND ${CMAKE_COMMAND} -DFOLDER=${PROJECT_SOURCE_DIR}/templates -DOUTPUT=embedded.cpp
          -P ${PROJECT_SOURCE_DIR}/cmake/embed.cmake
  DEPENDS ${device_code} cmake/embed.cmake VERBATIM)

fusejit_layer(support   USES dep_fmt PRIVATE dep_llvm dep_spdlog dep_xxhash)
fusejit_layer(templates SOURCES embedded.cpp)
fusejit_layer(jit       USES support templates PRIVATE dep_nvrtc)
fusejit_layer(cache     USES support PRIVATE dep_asio dep_hiredis dep_openssl)
fusejit_layer(runtime   USES jit cache dep_cuda dep_xxhash)
fusejit_layer(libraries USES runtime)
fusejit_layer(fusion    USES support)
fusejit_layer(ops       USES runtime libraries fusion)
fusejit_layer(deploy    USES ops PRIVATE dep_json)
file(READ deploy/families.json families)
file(CONFIGURE OUTPUT families/families.inc CONTENT "R\"json(@families@)json\"" @ONLY)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS deploy/families.json)
target_include_directories(fusejit_deploy PRIVATE ${PROJECT_BINARY_DIR}/families)
fusejit_layer(engine    USES deploy)
fusejit_layer(capi      USES engine)
target_link_libraries(fusejit_support PUBLIC Threads::Threads ${CMAKE_DL_LIBS})
# Each op has a private plan() and so on, so a unity build joins only the files that the ops share.
set_target_properties(fusejit_ops PROPERTIES UNITY_BUILD_MODE GROUP)
file(GLOB core_sources ops/core/*.cpp)
set_source_files_properties(${core_sources} PROPERTIES UNITY_GROUP core)
# An op adds itself to the registry, so a program needs its object even if nothing there is named.
target_link_libraries(fusejit_ops INTERFACE $<TARGET_OBJECTS:fusejit_ops>)

set(objects support templates jit cache runtime libraries fusion ops deploy engine capi)
list(TRANSFORM objects REPLACE ".+" "$<TARGET_OBJECTS:fusejit_\\0>")
add_library(fusejit SHARED ${objects})
add_library(fusejit::fusejit ALIAS fusejit)
target_compile_features(fusejit PUBLIC cxx_std_20)
target_include_directories(fusejit PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(fusejit PRIVATE
  ${FUSEJIT_LLVM_SUPPORT} ${FUSEJIT_HIREDIS} Threads::Threads ${CMAKE_DL_LIBS})
# nodelete: its fork and exit handlers, and the kernels that it loaded, outlast a dlclose.
target_link_options(fusejit PRIVATE
  LINKER:--gc-sections,-z,nodelete,-z,now,-Bsymbolic-functions,--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map)
# Minor releases keep source compatibility but may grow structs, so each has its own soname.
set_target_properties(fusejit PROPERTIES
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})

file(GLOB cli_sources CONFIGURE_DEPENDS cli/*.cpp)
add_executable(fusejit_cli ${cli_sources})
add_executable(fusejit::cli ALIAS fusejit_cli)
fusejit_expose_folder(fusejit_cli cli)
target_link_libraries(fusejit_cli PRIVATE fusejit_engine fusejit_dep_cli11 fusejit_dep_json)
set_target_properties(fusejit_cli PROPERTIES OUTPUT_NAME fusejit EXPORT_NAME cli)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/fusejit)
write_basic_package_version_file(fusejitConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(TARGETS fusejit fusejit_cli EXPORT fusejitTargets)
install(DIRECTORY include/fusejit TYPE INCLUDE)
install(EXPORT fusejitTargets NAMESPACE fusejit:: DESTINATION ${package_dir})
install(FILES cmake/fusejitConfig.cmake cmake/EmbedBundle.cmake
  ${PROJECT_BINARY_DIR}/fusejitConfigVersion.cmake DESTINATION ${package_dir})
# Its paths start from its own folder, so the installed tree can be moved.
file(RELATIVE_PATH to_includes ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/fusejit.pc.in fusejit.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/fusejit.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

if(FUSEJIT_BUILD_PYTHON)
  add_subdirectory(python)
endif()
if(FUSEJIT_BUILD_EXAMPLES AND TARGET fusejit_dep_cudart)
  add_subdirectory(examples)
  add_subdirectory(bench)
elseif(FUSEJIT_BUILD_EXAMPLES)
  message(WARNING "The examples and benchmarks are left out: libcudart_static.a was not found.")
endif()
if(FUSEJIT_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
