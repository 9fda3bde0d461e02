# A layer is a source folder built as a static library. It can include only itself and the layers
# that it uses, because its include path is a folder of links to just those.

add_library(fusejit_settings INTERFACE)
target_compile_features(fusejit_settings INTERFACE cxx_std_20)
target_compile_options(fusejit_settings INTERFACE
  -Wall -Wextra -Wconversion -Wno-psabi -fno-plt -ffunction-sections -fdata-sections
  $<$<BOOL:${FUSEJIT_WERROR}>:-Werror>)
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_GREATER_EQUAL 13)
  # It takes the reference that add_op() gives for one to its argument.
  target_compile_options(fusejit_settings INTERFACE $<$<COMPILE_LANGUAGE:CXX>:-Wno-dangling-reference>)
endif()
target_link_options(fusejit_settings INTERFACE LINKER:--gc-sections)

function(fusejit_expose_folder target folder)
  set(links ${PROJECT_BINARY_DIR}/layers/${folder})
  file(MAKE_DIRECTORY ${links})
  file(CREATE_LINK ${PROJECT_SOURCE_DIR}/${folder} ${links}/${folder} SYMBOLIC)
  target_include_directories(${target} PUBLIC
    $<BUILD_INTERFACE:${links}> $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
endfunction()

function(fusejit_layer name)
  cmake_parse_arguments(arg "" "" "USES;PRIVATE;SOURCES" ${ARGN})
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/${name}/*.cpp)
  add_library(fusejit_${name} STATIC ${sources} ${arg_SOURCES})
  fusejit_expose_folder(fusejit_${name} ${name})
  list(TRANSFORM arg_USES PREPEND fusejit_)
  list(TRANSFORM arg_PRIVATE PREPEND fusejit_)
  target_link_libraries(fusejit_${name} PUBLIC fusejit_settings ${arg_USES} PRIVATE ${arg_PRIVATE})
  set_target_properties(fusejit_${name} PROPERTIES
    POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON
    ARCHIVE_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/layers)
endfunction()
