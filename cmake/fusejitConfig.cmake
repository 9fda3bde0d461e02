include("${CMAKE_CURRENT_LIST_DIR}/fusejitTargets.cmake")
include("${CMAKE_CURRENT_LIST_DIR}/EmbedBundle.cmake")
